package admit

import (
	"cmp"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Change gives a running tenant as a request would have it. It does not look at the room on the cards.
func Change(t *tenant.Tenant, r share.Request, cards []Card, policy Policy) (*tenant.Tenant, error) {
	switch owner := t.Share.Owner; {
	case r.IsZero() || !r.Without(share.InSet).IsZero():
		return nil, invalid("only these keys of a running share can change: %s; give one of them", strings.Join(share.Names(share.InSet), ", "))
	case t.Bare && !r.Only(share.NeedsLibrary).IsZero():
		return nil, invalid("%v has no intercept library, so only its memory can change", owner)
	case t.Share.Partitioned():
		return nil, invalid("%v has a MIG partition, which cannot be resized; restart it with another request", owner)
	case !t.Lends && r.MemoryLimit != share.Memory{}:
		return nil, invalid("%v has no intercept library that can borrow; start it again with memory-limit in its request", owner)
	case t.Held():
		return nil, invalid("Kubernetes has booked %v, and would not know of a change; change the pod's request", owner)
	case t.Leaving():
		return nil, invalid("%v has ended; start it again with the new request", owner)
	case t.Away.State != "":
		return nil, invalid("%v is %s; run `gpu-shared resume %s` first", owner, t.State, t.Share.ID)
	case !t.Bound():
		return nil, invalid("%v is still being created; try again once it runs", owner)
	}
	next := t.In(t.State)
	for i, g := range t.Share.GPUs {
		c, err := Find(cards, g.UUID)
		if err != nil {
			return nil, invalid("the node no longer has %s; restart %v", g.UUID, t.Share.Owner)
		}
		next.Share.GPUs[i].Cap = cmp.Or(r.Memory.Of(c.Usable), g.Cap)
		next.Share.GPUs[i].Compute = cmp.Or(r.Compute, g.Compute)
		if err := policy.CheckLimit(t.Share.Owner, share.Memory{Bytes: next.Share.GPUs[i].Cap}, r.MemoryLimit, r.MemoryLimit, []Card{c}); err != nil {
			return nil, err
		}
		next.Share.GPUs[i] = withLimit(next.Share.GPUs[i], c, cmp.Or(r.MemoryLimit, share.Memory{Bytes: g.Limit}))
	}
	next.Share.ComputeLimit = cmp.Or(r.ComputeLimit, t.Share.ComputeLimit)
	next.Share.Priority = cmp.Or(r.Priority, t.Share.Priority)
	return next, policy.checkCompute(t.Share.Owner, next.Share.GPUs[0].Compute, next.Share.ComputeLimit)
}

// Grow refuses a change for which a card has no room. The cards must not count the share itself.
// What does not grow needs no room, even on a card that others have overfilled.
func Grow(was, next *share.Share, cards []Card, policy Policy) error {
	for i, g := range next.GPUs {
		c, err := Find(cards, g.UUID)
		if err != nil {
			return err
		}
		if old := was.GPUs[i]; g.Cap > old.Cap && !policy.Fits(c, g) || g.Compute > old.Compute && !c.Guarantees(g.Compute) {
			return Refuse(client.CodeNoRoom, "%v cannot grow to %s: without it, %s. Ask for less, or see who holds the rest with `gpu-shared status`",
				was.Owner, next.Terms(), shortfall(c, g, policy))
		}
	}
	return nil
}
