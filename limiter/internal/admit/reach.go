package admit

import (
	"cmp"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Reach is what a request could ever get.
type Reach struct {
	// Cards are the indexes of those that could serve it, of which it needs Count. Parts is what it takes of each.
	Cards []int
	Parts []share.GPU
	Count int
	// OneModel means that those must be of one model.
	OneModel bool
	// Least is the smallest share that it could have.
	Least []share.GPU
}

// ReachOf refuses a complete request that could never be granted, however long it waited.
func ReachOf(ask client.Ask, cards []Card, policy Policy) (r Reach, err error) {
	policy = policy.forAsk(ask)
	placed, err := Place(ask, cards, policy)
	if err != nil && client.CodeOf(err) != client.CodeNoRoom {
		return r, err
	}
	if len(ask.Exact) > 0 {
		if r.Least = placed; err != nil {
			r.Least = ask.Exact
		}
		return r, nil
	}
	candidates, count, _ := narrow(ask, cards) // Place has checked it
	for _, c := range candidates {
		if _, mayFit := obstacle(ask, count, c, policy); mayFit {
			r.Cards, r.Parts = append(r.Cards, c.Index), append(r.Parts, leastPart(c, ask.Request))
		}
	}
	r.Least = slices.SortedFunc(slices.Values(r.Parts), func(a, b share.GPU) int { return cmp.Compare(a.Cap, b.Cap) })
	r.OneModel = wantsOneModel(ask, count)
	r.Count, r.Least = count, r.Least[:min(count, len(r.Least))]
	// A pod outlives the daemon's restart with a larger quota, so it may wait for that.
	if over := policy.OverQuota(ask.Request.User, nil, Total{}.With(r.Least), cards); over != nil && !InPod(ask) {
		return r, invalid("%v is over a quota by itself: %s. Ask for less, or have the quota raised in the node's config", ask.Owner, over)
	}
	return r, nil
}

// leastPart is Part, rounded up to a partition on a card in MIG mode.
func leastPart(c Card, r share.Request) share.GPU {
	if c.MIG == nil {
		return Part(c, r)
	}
	least := c.MIG.Whole()
	for _, p := range c.MIG.Profiles {
		if c.MIG.Covers(p, r.Memory, r.Compute) && p.Memory < least.Memory {
			least = p
		}
	}
	return partitionPart(c, mig.Option{Profile: least})
}

// Serves reports whether a card in a request's reach has room for its part now.
func (p *Policy) Serves(c *Card, r *share.Request, part share.GPU) bool {
	if c.MIG == nil {
		return part.Cap <= max(c.Free(), 0) && c.Guarantees(part.Compute)
	}
	_, fits := partition(*r, []Card{*c}, p.For(r.User))
	return fits
}
