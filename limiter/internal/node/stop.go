package node

import (
	"context"
	"fmt"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Stop ends the processes of a share, or takes a request out of the queue.
func (n *Node) Stop(ctx context.Context, caller Caller, name string) (stopped client.Stopped, err error) {
	all := n.stoppable(caller)
	waiting := map[share.ID]func(error){}
	for _, e := range n.queue.Entries() {
		all = append(all, named{e.ID, e.Ask.Owner, caller.MayStop(e.UID, e.UserID)})
		waiting[e.ID] = func(why error) { n.queue.Cancel(e, why) }
	}
	found, err := findOwn(all, name, "stop")
	if err != nil {
		return stopped, err
	}
	by, _ := n.users.ByID(ctx, caller.UID) // or else its number will do
	stopped = client.Stopped{ID: found.id, Owner: found.owner, Queued: waiting[found.id] != nil}
	if stopped.Queued {
		waiting[found.id](admit.Refuse(client.CodeInvalid, "user %q took %v out of the queue", by.Name, found.owner))
		return stopped, nil
	}
	stopped.Killed, err = n.shares.Stop(ctx, found.id, func() {
		n.report(client.Event{
			Kind: client.EventStop, Share: found.id, Owner: found.owner,
			Message: fmt.Sprintf("user %q is stopping %v (share %s)", by.Name, found.owner, found.id),
		})
	})
	return stopped, err
}
