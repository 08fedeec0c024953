package pace

import (
	"math"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// quantum is how long the tenant that is furthest behind keeps the card.
	quantum = 20 * time.Millisecond
	// A tenant that asks for less than its share saves up GPU time for a burst:
	// at most maxCredit, and at most what its share earns in creditSpan.
	maxCredit  = 250 * time.Millisecond
	creditSpan = 2500 * time.Millisecond
	// maxDebt is the most GPU time that a tenant ever has to pay back.
	maxDebt = 5 * time.Second
	// leastRest is the weight left to the tenants with no guarantee on a full card.
	leastRest = 0.01
	// rent is the part of the time for which a tenant keeps others out that it
	// pays for, however little it says it used. So no report can starve them.
	rent = 0.5
	// drainTime is how long work that was queued before a gate closed is believed to run.
	drainTime = 250 * time.Millisecond
	// lately is how long a tenant counts as having been active, or idle.
	lately = time.Second
)

// terms are what a tenant was granted on a card, as fractions of it. Zero means none.
type terms struct {
	guarantee, ceiling float64
}

// activity is what a tenant did since the last step, on its own word.
type activity struct {
	// used is GPU time. It is negative when it corrects an earlier guess.
	used time.Duration
	// running counts its processes that have work on the card.
	running        int
	waiting, stuck bool
}

// standing is what the arbiter remembers of a tenant.
type standing struct {
	closed bool
	// ahead is its GPU time over its weight, from that of the competitor furthest behind.
	ahead time.Duration
	// allowance is the GPU time that its ceiling still allows, and capped that it has run out.
	allowance time.Duration
	capped    bool
	// prepaid is recent use that can pay for rent. surplus is older use, which can only be taken back.
	prepaid, surplus time.Duration
	// competes is set if it has work that its ceiling allows.
	competes                      bool
	closedFor, idleFor, activeFor time.Duration
	// reprieve is how much longer its gate stays open because it is stuck.
	reprieve time.Duration
}

// newcomer has all the credit that its terms allow.
var newcomer = standing{ahead: -time.Hour, allowance: time.Hour, idleFor: lately}

// claim is one paced tenant of a card.
type claim struct {
	id share.ID
	terms
	activity
	standing
}

// held reports whether the tenant has work that it may not start.
func (c *claim) held() bool {
	return c.waiting && c.closed
}

// round is the state of a card.
type round struct {
	claims []claim
	// leader has the card for left more, if anyone has.
	leader share.ID
	left   time.Duration
}

// arbitrate gives the round that follows, once dt has passed in which each
// tenant did what its activity says. The gates to set are in its standings.
func arbitrate(r round, dt time.Duration) round {
	r.claims = slices.Clone(r.claims)
	weights, contested := weigh(r.claims)
	due := r.rentDue(dt)
	challenged := false
	for i := range r.claims {
		c := &r.claims[i]
		competed := c.competes
		c.age(dt)
		c.spend(dt)
		c.competes = c.idleFor == 0 && !c.capped
		if c.id == r.leader {
			c.charge(weights[i], due)
		} else {
			c.charge(weights[i], 0)
		}
		challenged = challenged || c.competes && !competed
	}

	leader, last := r.find(r.leader), r.furthestBehind()
	r.left -= dt
	switch {
	case last < 0 || !contested:
		leader, r.leader = nil, ""
	case leader == nil || !leader.competes || r.left <= 0 || challenged && r.claims[last].activeFor <= dt:
		leader = &r.claims[last]
		r.leader, r.left = leader.id, quantum
	}

	// The origin follows the competitor furthest behind. It never jumps, or one that
	// is alone for an instant would be forgiven all that it owes the others.
	var shift time.Duration
	if last >= 0 {
		shift = min(max(r.claims[last].ahead, 0), scale(2*dt, 1/weights[last]))
	}
	for i := range r.claims {
		c := &r.claims[i]
		c.ahead = max(c.ahead-shift, -credit(weights[i]))
	}
	for i := range r.claims {
		c := &r.claims[i]
		c.setGate(c.capped || leader != nil && c.yieldsTo(leader, weights[i]), dt)
	}
	return r
}

// weigh gives each tenant's weight, and whether anyone has a guarantee to protect.
func weigh(claims []claim) (weights []float64, contested bool) {
	rest, sharers := 1.0, 0.0
	for i := range claims {
		c := &claims[i]
		rest -= c.guarantee
		if c.guarantee == 0 && c.idleFor < lately {
			sharers++
		}
	}
	weights = make([]float64, len(claims))
	for i := range claims {
		if weights[i] = claims[i].guarantee; weights[i] == 0 {
			weights[i] = max(rest, leastRest) / max(sharers, 1)
		}
	}
	return weights, rest < 1
}

// rentDue gives the least that the leader pays for dt.
func (r *round) rentDue(dt time.Duration) time.Duration {
	keepsOut, sharers := false, 1
	for i := range r.claims {
		if c := &r.claims[i]; c.id != r.leader {
			keepsOut = keepsOut || c.held() && !c.capped
			if c.closedFor < drainTime {
				sharers += c.running
			}
		}
	}
	if !keepsOut {
		return 0
	}
	return scale(dt, rent/float64(sharers))
}

func (r *round) find(id share.ID) *claim {
	for i := range r.claims {
		if r.claims[i].id == id {
			return &r.claims[i]
		}
	}
	return nil
}

// furthestBehind gives the index of that competitor, or -1 if nobody competes.
func (r *round) furthestBehind() int {
	last := -1
	for i := range r.claims {
		if c := &r.claims[i]; c.competes && (last < 0 || c.ahead < r.claims[last].ahead) {
			last = i
		}
	}
	return last
}

func (c *claim) age(dt time.Duration) {
	if c.running > 0 || c.waiting {
		c.idleFor, c.activeFor = 0, c.activeFor+dt
	} else {
		c.idleFor, c.activeFor = c.idleFor+dt, 0
	}
}

// spend sets the tenant's use against its ceiling.
func (c *claim) spend(dt time.Duration) {
	if c.ceiling == 0 {
		c.allowance, c.capped = newcomer.allowance, false
		return
	}
	// A busy tenant runs through a full allowance in less than a second, whatever its ceiling.
	full := scale(time.Second, c.ceiling*(1-c.ceiling))
	c.allowance = min(max(c.allowance+scale(dt, c.ceiling)-c.used, -maxDebt), full)
	// It reopens with enough for a stretch of work, since each handover blurs the figures.
	c.capped = c.allowance < 0 || c.capped && c.allowance < min(scale(2*quantum, c.ceiling), full)
}

// charge moves the tenant ahead by its use, or by the rent if that is more.
func (c *claim) charge(weight float64, due time.Duration) {
	c.prepaid += c.used - due
	if c.used < 0 {
		c.prepaid, c.surplus = c.prepaid+min(c.surplus, -c.used), 0
	}
	shortfall, excess := max(-c.prepaid, 0), max(c.prepaid-2*quantum, 0)
	c.prepaid, c.surplus = c.prepaid+shortfall-excess, min(c.surplus+excess, maxDebt)
	c.ahead = min(c.ahead+scale(c.used+shortfall, 1/weight), scale(maxDebt, 1/weight))
}

// yieldsTo reports whether the tenant has to leave the card to the leader. One
// that would win a turn by asking need not ask, so a light service never waits.
func (c *claim) yieldsTo(leader *claim, weight float64) bool {
	if c == leader || c.ahead <= -credit(weight)/2 {
		return false
	}
	return c.competes || c.ahead > leader.ahead
}

// setGate closes the gate if it should be, but not for good on a stuck tenant:
// its running kernel may be waiting for the very launch that is held.
func (c *claim) setGate(closed bool, dt time.Duration) {
	c.reprieve = max(c.reprieve-dt, 0)
	if c.stuck && c.waiting && c.closedFor >= drainTime {
		c.reprieve = quantum
	}
	if c.closed = closed && c.reprieve == 0; c.closed {
		c.closedFor += dt
	} else {
		c.closedFor = 0
	}
}

// pause gives how long the card may be left alone before the next round.
func (r *round) pause() time.Duration {
	pause := quantum
	leader := r.find(r.leader)
	for i := range r.claims {
		switch c := &r.claims[i]; {
		case c.held() && !c.capped && leader != nil && leader.activeFor < lately:
			// A leader that was idle lately may be so again, and the card with it.
			return 500 * time.Microsecond
		case c.idleFor == 0:
			pause = 2 * time.Millisecond
		}
	}
	return pause
}

// credit gives how far behind a tenant may fall, in the unit of ahead.
func credit(weight float64) time.Duration {
	return min(scale(maxCredit, 1/weight), creditSpan)
}

func scale(d time.Duration, factor float64) time.Duration {
	return time.Duration(math.Round(float64(d) * factor))
}
