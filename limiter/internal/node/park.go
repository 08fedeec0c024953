package node

import (
	"context"
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// moveWait is how long a call waits for a park or a wake, which goes on after it.
const moveWait = 30 * time.Second

// Park moves a tenant to host memory now.
func (n *Node) Park(ctx context.Context, caller Caller, name string) (client.ShareStatus, error) {
	by, _ := n.users.ByID(ctx, caller.UID) // or else its number will do
	return n.move(ctx, caller, name, "park", func(ctx context.Context, id share.ID) error {
		return n.parker.Park(ctx, id, fmt.Sprintf("user %q asked for that", by.Name))
	})
}

// Resume has a parked tenant woken.
func (n *Node) Resume(ctx context.Context, caller Caller, name string) (client.ShareStatus, error) {
	return n.move(ctx, caller, name, "resume", func(ctx context.Context, id share.ID) error {
		n.parker.Resume(ctx, id)
		return nil
	})
}

func (n *Node) move(ctx context.Context, caller Caller, name, verb string, do func(context.Context, share.ID) error) (client.ShareStatus, error) {
	found, err := findOwn(n.stoppable(caller), name, verb)
	if err != nil {
		return client.ShareStatus{}, err
	}
	waiting, stop := context.WithTimeout(ctx, moveWait)
	defer stop()
	if err := do(waiting, found.id); err != nil {
		return client.ShareStatus{}, admit.Refuse(client.CodeInvalid, "cannot %s %v: %v", verb, found.owner, err)
	}
	t := n.store.Tenants().Get(found.id)
	if t == nil {
		return client.ShareStatus{}, admit.Refuse(client.CodeNotFound, "%v has ended", found.owner)
	}
	return n.shareStatus(t), nil
}
