package node

import (
	"context"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
)

// Stop ends the processes of a share, or takes a request out of the queue.
func (n *Node) Stop(ctx context.Context, caller Caller, name string) (stopped client.Stopped, err error) {
	all := n.stoppable(caller)
	queue, _ := n.line.Queue()
	for _, d := range queue {
		all = append(all, named{d.ID, d.Ask.Owner, caller.MayStop(d.UID, d.UserID)})
	}
	found, err := findOwn(all, name, "stop")
	if err != nil {
		return stopped, err
	}
	by, _ := n.users.ByID(ctx, caller.UID) // or else its number will do
	stopped = client.Stopped{ID: found.id, Owner: found.owner}
	if i := slices.IndexFunc(queue, func(d schedule.Decision) bool { return d.ID == found.id }); i >= 0 {
		if stopped.Queued = n.cancel(queue[i].Waiter, admit.Refuse(client.CodeInvalid, "user %q took %v out of the queue", by.Name, found.owner)); stopped.Queued {
			return stopped, nil
		}
		retry.For(ctx, time.Second, time.Millisecond, func() bool { return n.store.Tenants().Get(found.id) != nil }) // it has just been granted
	}
	stopped.Killed, err = n.shares.Stop(ctx, found.id, func() {
		n.report(client.Event{
			Kind: client.EventStop, Share: found.id, Owner: found.owner,
			Message: fmt.Sprintf("user %q is stopping %v (share %s)", by.Name, found.owner, found.id),
		})
	})
	return stopped, err
}
