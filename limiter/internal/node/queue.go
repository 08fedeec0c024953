package node

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// A call in the queue is answered after as many seconds as its place, within these bounds.
	// So those near the front see it move, and a long queue costs little.
	minHold, maxHold = 2, 300
	maxQueued        = 2048
	// maxPerUser is for the processes of one user other than root. It leaves some of the user's connections for those that run.
	maxPerUser = 256
)

// recoverQueue takes up the requests that waited when the last daemon ended.
func (n *Node) recoverQueue(ctx context.Context) error {
	records, err := ledger.LoadNotes[ledger.Queued](n.records, n.boot)
	if len(records) > 0 {
		n.cards.Sample(ctx)
	}
	var users []string
	for _, r := range records {
		users = append(users, r.Ask.Request.User)
	}
	n.lookUpGroups(n.policy(), users)
	for _, r := range records {
		if w, err := schedule.NewRequest(r, n.rooms(), n.policy()); err == nil {
			n.line.Join(w)
		} else {
			_ = n.records.RemoveNote(r) // the config has changed, and its caller is told why when it calls again
			n.recordLeaving(r, err)
		}
	}
	n.line.Notify()
	return err
}

// reattach gives the waiter that an earlier call of the same request left in the queue, or nil.
func (n *Node) reattach(a *attempt) *schedule.Waiter {
	return n.line.Find(func(w *schedule.Waiter) bool {
		return w.Class == schedule.Request && w.Ask.Owner.ID == a.Ask.Owner.ID && w.Ask.Owner.Kind == a.Ask.Owner.Kind && (w.IsPod() || w.Caller == a.Caller)
	})
}

// join gives a complete request its waiter. A pod whose request has changed since its last call keeps its place.
func (n *Node) join(a *attempt, last *schedule.Waiter) (*schedule.Waiter, error) {
	if last != nil {
		if a.ID, a.Since = last.ID, last.Since; reflect.DeepEqual(a.Ask, last.Ask) {
			return last, nil
		}
		defer n.line.Leave(last)
	}
	w, err := schedule.NewRequest(a.Queued, n.rooms(), n.policy())
	if err == nil {
		n.line.Join(w)
	}
	return w, err
}

// leave takes a request out of the line. why is nil unless it has waited in the queue in vain.
func (n *Node) leave(w *schedule.Waiter, why error) {
	if !n.line.Leave(w) {
		return
	}
	if w.Waits {
		_ = n.records.RemoveNote(w.Queued) // the next daemon drops a record whose caller has gone
	}
	if why != nil {
		n.recordLeaving(w.Queued, why)
	}
}

func (n *Node) recordLeaving(q ledger.Queued, why error) {
	if errors.Is(why, context.Canceled) {
		why = errors.New("the program that asked has ended, as when its terminal is closed")
	}
	n.options.Events.Add(client.Event{
		Kind: client.EventLeftQueue, Share: q.ID, Owner: q.Ask.Owner, User: q.Ask.Request.User,
		Message: fmt.Sprintf("%v (%s) left the queue after %s: %v", q.Ask.Owner, q.ID, share.FormatTime(time.Since(q.Since)), why),
	})
}

func (n *Node) dropIfAbandoned(w *schedule.Waiter) {
	if !w.IsPod() && w.Caller.Gone() {
		n.leave(w, context.Canceled)
	}
}

// cancel has requests refused at their open calls, or else at their next. It gives those that have been granted.
func (n *Node) cancel(why func(*schedule.Waiter) error, waiters ...*schedule.Waiter) (granted []*schedule.Waiter) {
	granted = n.line.Cancel(why, waiters...)
	for _, w := range waiters {
		if w.IsPod() && !slices.Contains(granted, w) { // there may be no next call
			n.leave(w, why(w))
		}
	}
	return granted
}

// turn makes one call of a request. Unless the decision has Start, it gives the caller's answer,
// and stays says whether the request keeps its place for the next call.
func (n *Node) turn(ctx context.Context, a *attempt, w *schedule.Waiter) (d schedule.Decision, stays bool, err error) {
	if a.resumed && !w.IsPod() {
		return n.hold(ctx, w)
	}
	if !w.Ask.Request.Memory.Auto {
		n.booker.Trim(ctx)
	}
	d, err = n.line.Try(ctx, w)
	switch {
	case err != nil || d.Start != nil:
		return d, w.IsPod() && err != nil && client.CodeOf(err) == "", err
	case !w.Waits && a.Ask.Request.Wait != nil:
		return d, false, admit.Refuse(client.CodeTimedOut, "%s", d.Why)
	case !w.Waits || w.IsPod():
		return d, w.Waits, &client.Error{Code: client.CodeNoRoom, Reason: d.Reason, Message: d.Why}
	case n.queueIsFull(w):
		return d, false, admit.Refuse(client.CodeNoRoom, "the queue is full: it holds %d requests, and %d from one user other than root. "+
			"Start fewer at a time, as with `xargs -P`", maxQueued, maxPerUser)
	}
	if err := n.records.PutNote(w.Queued); err != nil {
		n.options.Events.AddSeldom("queue", client.Event{Kind: client.EventWarning, Message: fmt.Sprintf("a request waits, but would lose its place if the daemon restarted: %v", err)})
	}
	n.options.Log.WithField("owner", w.Ask.Owner.String()).Debugf("queued, because %s", d.Why)
	return d, true, queued(d)
}

// queueIsFull counts the requests that joined the queue before w.
func (n *Node) queueIsFull(w *schedule.Waiter) bool {
	queue, _ := n.line.Queue()
	queue = slices.DeleteFunc(queue, func(d schedule.Decision) bool { return !d.Since.Before(w.Since) })
	return len(queue) >= maxQueued ||
		w.UID != 0 && len(slices.DeleteFunc(queue, func(d schedule.Decision) bool { return d.UID != w.UID })) >= maxPerUser
}

// hold is turn for a request that is in the queue. It returns when that may start, or it is time to answer.
func (n *Node) hold(ctx context.Context, w *schedule.Waiter) (d schedule.Decision, stays bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(n.options.Serving, cancel)()
	hold := time.Duration(min(max(n.line.Last(w).Place, minHold), maxHold)) * time.Second
	last := !w.Until().IsZero() && time.Until(w.Until()) <= hold
	if last {
		hold = time.Until(w.Until())
	}
	switch d, err = n.line.Await(ctx, w, hold); {
	case err != nil || d.Start != nil:
		return d, n.options.Serving.Err() != nil && client.CodeOf(err) == "", err // it keeps its place for the next daemon
	case last:
		return d, false, admit.Refuse(client.CodeTimedOut, "%v gave up after waiting %v for %s, as number %d of %d in the queue. Wait longer, or ask for less",
			w.Ask.Owner, *w.Ask.Request.Wait, awaited(d), d.Place, d.Queued)
	}
	return d, true, queued(d)
}

// queued gives the answer that tells a request its place.
func queued(d schedule.Decision) error {
	message := fmt.Sprintf("%v is number %d of %d in the queue, and waits for %s", d.Ask.Owner, d.Place, d.Queued, awaited(d))
	if !d.LatestStart.IsZero() {
		message += fmt.Sprintf("; time limits will have made room in %s", share.FormatTime(max(time.Until(d.LatestStart), 0)))
	}
	return &client.Error{Code: client.CodeQueued, Waiter: new(waiterOf(d)), Message: message}
}

func waiterOf(d schedule.Decision) client.Waiter {
	w := client.Waiter{
		ID: d.ID, Owner: d.Ask.Owner, User: d.Ask.Request.User, Request: d.Ask.Request,
		Since: d.Since, Until: d.Until(), LatestStart: d.LatestStart, Place: d.Place, Reason: d.Reason, Behind: d.Behind,
	}
	if w.Request.Name, w.Request.User = "", ""; d.IsPod() {
		w.Request.Devices = nil // the plugin names all that are offered
	}
	return w
}

func awaited(d schedule.Decision) string {
	r := d.Ask.Request
	room, cards := r.Memory.String(), "a GPU"
	if r.Memory.Percent != 0 {
		room += " of the memory"
	}
	if r.Compute != 0 {
		room += fmt.Sprintf(" and %v of the time", r.Compute)
	}
	if r.GPUs > 1 {
		cards = fmt.Sprint(r.GPUs, " GPUs")
	}
	switch d.Reason {
	case client.WaitQuota:
		return fmt.Sprintf("room in the quota of user %q, or of a group", r.User)
	case client.WaitTurn:
		return "the requests before it"
	case client.WaitService:
		return fmt.Sprintf("%v to end, which has room that it needs", d.Behind)
	case client.WaitCard:
		return fmt.Sprintf("%s that could give it %s; `gpu-shared status` shows what is in the way", cards, room)
	}
	return fmt.Sprintf("%s to be free on %s", room, cards)
}
