package admit

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// OnlyTime reports whether a change is of the time limit alone, which touches no card and no page.
func OnlyTime(r share.Request) bool {
	return slices.Equal(r.Given(), []string{"time-limit"})
}

// Change gives a running tenant as a request would have it. It does not look at the room on the cards.
func Change(t *tenant.Tenant, r share.Request, cards []Card, policy Policy) (*tenant.Tenant, error) {
	policy = policy.For(t.Share.User)
	onlyTime := OnlyTime(r)
	switch owner := t.Share.Owner; {
	case r.IsZero() || !r.Without(share.InSet).IsZero():
		return nil, invalid("only these keys of a running share can change: %s; give one of them", strings.Join(share.Names(share.InSet), ", "))
	case t.InPod && r.TimeLimit != 0:
		return nil, noTimeLimit(owner)
	case t.TimedOut:
		return nil, invalid("%v has reached its time limit, and is being stopped", owner)
	case onlyTime && t.Live(): // any tenant can be stopped
	case t.WholeCards:
		return nil, invalid("%v has whole cards, with isolation=none; restart it with another request", owner)
	case r.Memory.Auto || t.Share.Auto && cmp.Or(r.Memory, r.MemoryLimit) != share.Memory{}:
		return nil, invalid("%v cannot change to or from memory=auto, nor can the memory-limit of that; restart it with another request", owner)
	case t.NoLibrary && !r.Only(share.NeedsLibrary).IsZero():
		return nil, invalid("%v has no intercept library, so only its memory can change", owner)
	case t.Share.Partitioned():
		return nil, invalid("%v has a MIG partition, which cannot be resized; restart it with another request", owner)
	case !t.Lends && r.MemoryLimit != share.Memory{}:
		return nil, invalid("%v has no intercept library that can borrow; start it again with memory-limit in its request", owner)
	case t.LastsUntilReleased():
		return nil, invalid("Kubernetes has booked %v, and would not know of a change; change the pod's request", owner)
	case t.Leaving():
		return nil, invalid("%v has ended; start it again with the new request", owner)
	case t.Checkpoint.State != "":
		return nil, invalid("%v is %s; run `gpu-shared resume %s` first", owner, t.State, t.Share.ID)
	case !t.Bound():
		return nil, invalid("%v is still being created; try again once it runs", owner)
	}
	next := t.In(t.State)
	next.Share.SetTimeLimit(cmp.Or(r.TimeLimit, t.Share.TimeLimit()))
	if next.Warned = t.Warned && r.TimeLimit == 0; onlyTime {
		return next, nil
	}
	for i, g := range t.Share.GPUs {
		c, err := Find(cards, g.UUID)
		if err != nil {
			return nil, invalid("the node no longer has %s; restart %v", g.UUID, t.Share.Owner)
		}
		next.Share.GPUs[i].Cap = cmp.Or(r.Memory.Of(c.Usable), g.Cap)
		next.Share.GPUs[i].Compute = cmp.Or(r.Compute, g.Compute)
		if part := next.Share.GPUs[i]; part.Cap > max(g.Cap, policy.Most(c)) {
			return nil, Refuse(client.CodeNoRoom, "%v cannot grow to %v: %s. Ask for less", t.Share.Owner, part.Cap, shortfall(c, part, policy))
		}
		if err := policy.CheckLimit(t.Share.Owner, share.Memory{Bytes: next.Share.GPUs[i].Cap}, r.MemoryLimit, r.MemoryLimit, []Card{c}); err != nil {
			return nil, err
		}
		next.Share.GPUs[i] = withLimit(next.Share.GPUs[i], c, cmp.Or(r.MemoryLimit, share.Memory{Bytes: g.Limit}))
	}
	next.Share.ComputeLimit = cmp.Or(r.ComputeLimit, t.Share.ComputeLimit)
	next.Share.Priority = cmp.Or(r.Priority, t.Share.Priority)
	return next, policy.checkCompute(t.Share.Owner, next.Share.GPUs[0].Compute, next.Share.ComputeLimit)
}

// GrowthRefusal says which card has no room for a share to become next. The cards must not count the share itself.
func GrowthRefusal(was *share.Share, next []share.GPU, cards []Card, policy Policy) string {
	why := "one of its GPUs is gone"
	for i, g := range next {
		c, err := Find(cards, g.UUID)
		if old := was.GPUs[i]; err == nil && (g.Cap > max(old.Cap, c.FreeFor(was)) || g.Compute > old.Compute && !c.Guarantees(g.Compute)) {
			if c.Cordoned {
				c.Problem = ""
			}
			why = shortfall(c, g, policy.For(was.User))
		}
	}
	return fmt.Sprintf("%v cannot grow that much: without it, %s. Ask for less, or see who holds the rest with `gpu-shared status`", was.Owner, why)
}

// ErrNeedsMore means that a request does not fit in the room of its owner's last share.
var ErrNeedsMore = errors.New("it needs more than its last share had")

// Again places a request within its owner's last share, which the cards must not count. That delays nobody, so it takes no turn.
func Again(ask client.Ask, last *tenant.Tenant, cards []Card, policy Policy) ([]share.GPU, error) {
	cards = slices.Clone(cards)
	for i := range cards {
		if c := &cards[i]; last.Share.Index(c.UUID) < 0 {
			c.Problem, c.Cordoned = "its last share was not there", true
		} else {
			was := last.Share.GPUs[0].Partition
			c.Partitions = slices.DeleteFunc(slices.Clone(c.Partitions), func(o mig.Option) bool { return o.Profile.Name != was.Profile || o.Start != was.Start })
		}
	}
	gpus, err := Place(ask, cards, policy)
	if err != nil || last.OffCards() || last.Share.User != ask.Request.User || slices.ContainsFunc(gpus, func(g share.GPU) bool {
		was := last.Share.GPUs[last.Share.Index(g.UUID)]
		return g.Cap > was.Cap || g.Compute > was.Compute || g.Limit > max(was.Cap, was.Limit)
	}) {
		return nil, ErrNeedsMore
	}
	return gpus, nil
}
