package node

import (
	"context"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Discount tells a standalone node what the machine's daemon has left to book on each card. It places no more than that.
func (n *Node) Discount(daemon []client.GPUStatus) {
	for _, g := range daemon {
		if c := n.cards.Get(g.UUID); c != nil {
			c.Unbooked.Store(new(max(g.Free, 0)))
		}
	}
}

// Confine has a share's library refuse what the daemon has booked for others since. The
// watchdog goes on judging by the cap, so nothing is killed for it.
func (n *Node) Confine(ctx context.Context, id share.ID) {
	n.cards.Sample(ctx)
	t := n.store.Tenants().Get(id)
	if t == nil {
		return
	}
	for _, c := range n.cards.Of(&t.Share) {
		if free, i := c.Unbooked.Load(), t.Share.Index(c.Card.UUID); free != nil {
			t.Pages.SetCap(i, min(t.Share.GPUs[i].Cap, max(c.Use(id).Memory+*free, share.MiB)), 0)
		}
	}
}
