package node

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Stop ends the processes of a share, or takes a request out of the queue.
func (n *Node) Stop(ctx context.Context, caller Caller, name string) (client.Stopped, error) {
	all, waiters := n.everything(caller)
	found, err := findOwn(all, name, "stop")
	if err != nil {
		return client.Stopped{}, err
	}
	stopped := n.stop(ctx, caller, []named{found}, waiters)[0]
	if stopped.Error != nil {
		return stopped, stopped.Error
	}
	return stopped, nil
}

// StopAll is Stop for a selection. A name that selects nothing gives an item with only an error.
func (n *Node) StopAll(ctx context.Context, caller Caller, which client.Selection) ([]client.Stopped, error) {
	all, waiters := n.everything(caller)
	if name := strings.TrimSpace(which.User); name != "" {
		user, err := n.users.ByName(ctx, name)
		all = slices.DeleteFunc(all, func(s named) bool { return s.user != name && (err != nil || s.user != user.Name) })
		if len(all) == 0 && err != nil {
			return nil, admit.Refuse(client.CodeInvalid, "cannot find the user %.64q: %v; `gpu-shared status` lists the users", name, err)
		}
		if len(which.Names) == 0 && slices.ContainsFunc(all, func(s named) bool { return !s.own }) {
			return nil, admit.Refuse(client.CodeForbidden, "the shares of user %.64q are not yours to stop; run this as root", name)
		}
	} else if len(which.Names) == 0 {
		return nil, admit.Refuse(client.CodeInvalid, "nothing is selected; give names or a user")
	}
	results, chosen := []client.Stopped{}, map[share.ID]bool{}
	for _, name := range which.Names {
		found, err := toStop(all, name)
		if err != nil {
			results = append(results, client.Stopped{Error: admit.AsError(err)})
			continue
		}
		for _, s := range found {
			chosen[s.id] = true
		}
	}
	all = slices.DeleteFunc(all, func(s named) bool { return len(which.Names) > 0 && !chosen[s.id] })
	return append(results, n.stop(ctx, caller, all, waiters)...), nil
}

// everything gives the shares and the waiting requests. It reads the line first, since a request leaves that only once the store has it.
func (n *Node) everything(caller Caller) (all []named, waiters map[share.ID]*schedule.Waiter) {
	requests := n.line.Requests()
	all, waiters = n.stoppable(caller), map[share.ID]*schedule.Waiter{}
	for _, w := range requests {
		if !slices.ContainsFunc(all, func(s named) bool { return s.id == w.ID }) {
			waiters[w.ID] = w
		}
	}
	for _, w := range requests {
		if waiters[w.ID] == w {
			all = append(all, named{w.ID, w.Ask.Owner, w.Ask.Request.User, caller.MayStop(w.UID, w.UserID)})
		}
	}
	return all, waiters
}

// stop takes the requests out of the queue first and all at once, so that none starts in the room that another frees.
func (n *Node) stop(ctx context.Context, caller Caller, chosen []named, waiters map[share.ID]*schedule.Waiter) []client.Stopped {
	ctx = context.WithoutCancel(ctx)       // half of a sweep is of no use to anyone
	by, _ := n.users.ByID(ctx, caller.UID) // or else its number will do
	var waiting []*schedule.Waiter
	for _, s := range chosen {
		if w := waiters[s.id]; w != nil {
			waiting = append(waiting, w)
		}
	}
	cancelled := map[share.ID]bool{}
	why := func(w *schedule.Waiter) error {
		cancelled[w.ID] = true
		return admit.Refuse(client.CodeInvalid, "user %q took %v out of the queue", by.Name, w.Ask.Owner)
	}
	// One that has just been granted is about to be in the store, or back in the queue.
	retry.For(ctx, time.Minute, time.Millisecond, func() bool {
		waiting = slices.DeleteFunc(n.cancel(why, waiting...), func(w *schedule.Waiter) bool {
			return n.line.Find(func(other *schedule.Waiter) bool { return other == w }) == nil
		})
		return len(waiting) == 0
	})
	results := make([]client.Stopped, len(chosen))
	var all sync.WaitGroup
	for i, s := range chosen {
		result := &results[i]
		if *result = (client.Stopped{ID: s.id, Owner: s.owner, Queued: cancelled[s.id]}); result.Queued {
			continue
		}
		all.Go(func() {
			var err error
			result.Killed, err = n.shares.Stop(ctx, s.id, func() {
				n.report(client.Event{Kind: client.EventStop, Share: s.id, Owner: s.owner, Message: fmt.Sprintf("user %q is stopping %v (share %s)", by.Name, s.owner, s.id)})
			})
			if err != nil && client.CodeOf(err) != client.CodeNotFound { // which has ended by itself
				result.Error = admit.AsError(err)
			}
		})
	}
	all.Wait()
	return results
}
