package node

import (
	"context"
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
)

// A call in the queue is answered after as many seconds as its place, within these bounds.
// So those near the front see it move, and a long queue costs little.
const minHold, maxHold = 2, 20

// join puts a request that was refused for now into the queue, and gives the answer that tells its place.
func (n *Node) join(a *attempt, refusal error) error {
	if *a.Ask.Request.Wait == 0 {
		return admit.Refuse(client.CodeTimedOut, "%v", refusal)
	}
	if err := n.queue.Join(a.entry); err != nil {
		return err
	}
	n.parker.Wake()
	n.options.Log.WithField("owner", a.Ask.Owner.String()).Debugf("queued, because %v", refusal)
	return n.pause(a)
}

// wait holds the call of a request in the queue, until it is granted or it is time to answer.
func (n *Node) wait(ctx context.Context, a *attempt) (grant client.Grant, err error) {
	w, _ := n.queue.Status(a.entry)
	hold := time.Duration(min(max(w.Place, minHold), maxHold)) * time.Second
	last := !w.Until.IsZero() && time.Until(w.Until) <= hold
	if last {
		hold = time.Until(w.Until)
	}
	for due := time.After(hold); ; {
		select {
		case <-a.entry.Turn:
			if grant, err = n.grant(ctx, a, false); client.CodeOf(err) == client.CodeNoRoom {
				continue
			}
		case <-due:
			if !last {
				return grant, n.pause(a)
			}
			w, length := n.queue.Status(a.entry)
			err = admit.Refuse(client.CodeTimedOut, "%v gave up after waiting %v for %s, as number %d of %d in the queue. Wait longer, or ask for less",
				a.Ask.Owner, *a.Ask.Request.Wait, awaited(w), w.Place, length)
		case <-ctx.Done():
			err = ctx.Err()
		case <-n.options.Stopping:
			err = context.Canceled
		}
		select {
		case <-n.options.Stopping:
			if err != nil && client.CodeOf(err) == "" {
				return grant, context.Canceled // it keeps its place for the next daemon
			}
		default:
		}
		n.queue.Leave(a.entry)
		return grant, err
	}
}

func (n *Node) pause(a *attempt) error {
	n.queue.Pause(a.entry)
	w, length := n.queue.Status(a.entry)
	return &client.Error{
		Code: client.CodeQueued, Waiter: &w,
		Message: fmt.Sprintf("%v is number %d of %d in the queue, and waits for %s", w.Owner, w.Place, length, awaited(w)),
	}
}

func awaited(w client.Waiter) string {
	switch w.Reason {
	case client.WaitQuota:
		return fmt.Sprintf("room in the quota of user %q", w.User)
	case client.WaitTurn:
		return "the requests before it"
	}
	room, cards := w.Request.Memory.String(), "a GPU"
	if w.Request.Memory.Percent != 0 {
		room += " of the memory"
	}
	if w.Request.Compute != 0 {
		room += fmt.Sprintf(" and %v of the time", w.Request.Compute)
	}
	if w.Request.GPUs > 1 {
		cards = fmt.Sprint(w.Request.GPUs, " GPUs")
	}
	return fmt.Sprintf("%s to be free on %s", room, cards)
}

// waitingPods are those that gpu-shared-kubelet last named. They take their turns there, and are only shown here.
type waitingPods struct {
	list  []client.Waiter
	until time.Time
}

// ShowWaitingPods replaces them.
func (n *Node) ShowWaitingPods(caller Caller, pods []client.Waiter) error {
	if !caller.Admin {
		return admit.Refuse(client.CodeForbidden, "only root may name the pods that wait")
	}
	n.pods.Store(&waitingPods{pods, time.Now().Add(10 * time.Second)})
	return nil
}

// waiters gives the queue, and then the pods.
func (n *Node) waiters() (all []client.Waiter) {
	for _, e := range n.queue.Entries() {
		w, _ := n.queue.Status(e)
		all = append(all, w)
	}
	if pods := n.pods.Load(); pods != nil && time.Now().Before(pods.until) {
		all = append(all, pods.list...)
	}
	return all
}
