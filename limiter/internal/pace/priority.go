package pace

import (
	"math"
	"time"
)

// priority orders tenants. While one has work, those below it launch nothing.
type priority int

const (
	low priority = iota - 1
	normal
	high
)

const (
	// grace is how long a tenant keeps those below it out after it was first seen idle,
	// so that a gap inside one request does not let them in.
	grace = shortPause
	// maxAdvance is how much GPU time beyond its guarantee counts towards a tenant's later
	// guarantee. With quantum, it bounds what the tenant can be short of in any 5 s.
	maxAdvance = 50 * time.Millisecond
)

// rank is who goes first at the moment. It is twice a tenant's priority, unless the tenant
// is short of its guarantee: then it is promoted, at first to just below the highest priority.
type rank int

const (
	noRank      rank = math.MinInt
	overdueRank      = 2*rank(high) + 1
)

// precedence is what the arbiter remembers for a tenant's rank.
type precedence struct {
	rank rank
	// owed is the GPU time that it is short of its guarantee. It is negative for an advance.
	owed time.Duration
	// lagging means that half of its advance is gone, and overdue that it is owed a quantum.
	lagging, overdue bool
	graceLeft        time.Duration
}

// rerank follows dt, in which the tenant took some of the card's time.
func (c *contender) rerank(classes *classes, took time.Duration, competed bool, dt time.Duration) {
	switch {
	case c.overLimit || c.priority == classes.lowest:
		c.graceLeft = 0
	case competed:
		c.graceLeft = grace
	default:
		c.graceLeft = max(c.graceLeft-dt, 0)
	}

	floor := c.guarantee
	if floor == 0 {
		floor = leastShare / float64(max(classes.of(c.priority).unguaranteed, 1))
	}
	advance := min(scale(time.Second, floor), maxAdvance)
	if classes.lowest == classes.highest {
		c.owed = -advance // weights alone keep the guarantees
	} else if c.competes {
		c.owed += scale(dt, floor)
	}
	c.owed = min(max(c.owed-took, -advance), maxCredit)
	c.lagging = c.owed > -advance/2 || c.lagging && c.owed > -advance
	c.overdue = c.owed >= quantum || c.overdue && c.owed > 0

	switch c.rank = 2 * rank(c.priority); {
	case c.competes && c.overdue:
		c.rank = overdueRank
	case c.competes && c.lagging:
		c.rank = max(c.rank, 2*rank(classes.highest)-1)
	}
}

func (c *contender) promoted() bool {
	return c.rank > 2*rank(c.priority)
}

// holdsCard reports whether the tenant keeps out those of a lower rank.
func (c *contender) holdsCard() bool {
	return c.competes || c.graceLeft > 0
}

// behind reports whether the tenant has more right to the card than another of its rank.
func (c *contender) behind(other *contender) bool {
	if c.promoted() {
		return c.owed > other.owed
	}
	return c.vruntime < other.vruntime
}

// topRank gives the rank below which every gate is closed.
func (r *round) topRank() rank {
	top := noRank
	for i := range r.contenders {
		if c := &r.contenders[i]; c.holdsCard() {
			top = max(top, c.rank)
		}
	}
	return top
}
