package pace

import (
	"cmp"
	"math"
	"slices"
	"time"
)

const (
	// quantum is how long a tenant keeps a card that others wait for, and how far it may fall short of its guarantee.
	quantum = 20 * time.Millisecond
	// credit is how far back a tenant's unused guarantee still counts, and so what it can save up for a burst.
	credit = 500 * time.Millisecond
	// maxDebt is the most GPU time that a tenant ever has to pay back.
	maxDebt = 5 * time.Second
	// maxAdvance is how much GPU time beyond its guarantee counts towards a tenant's later
	// guarantee. With quantum, it bounds what the tenant can be short of in any 5 s.
	maxAdvance = 50 * time.Millisecond
	// leastGain is the part of a card that a light tenant must stand to gain, if the card is to be left idle for it.
	leastGain = 0.03
	// lately is how long a tenant counts as having been active, or held back.
	lately = time.Second
)

// account is what is remembered of a tenant while it is awake. With its parts, it has a balance for each of its terms.
type account struct {
	// overLimit means that it has used all that its ceiling allows, on one of its cards.
	overLimit bool
	// owed is the GPU time that it is short of its guarantee, or less than 0 for an advance.
	// lagging means that half of its advance is gone, and short that it is owed a quantum.
	owed           time.Duration
	lagging, short bool
	// vruntime is its GPU time over its weight, as in the kernel's scheduler. It counts
	// from that of the peer that is furthest behind and is waiting for the card.
	vruntime time.Duration
	// weight is its part of the time that its priority gets, if all are busy. floor is its
	// guarantee, or the little that it gets without one.
	weight, floor float64
	// rate is the part of the last second or so that it has used, on its busiest card.
	rate float64

	// settled means that it is idle and has no debts, so it could start again with a new account.
	settled bool

	idleFor, activeFor, unhinderedFor time.Duration
	habits
}

var newAccount = account{idleFor: lately, unhinderedFor: lately}

// habits is how a tenant has lately worked, at the times when it had work.
type habits struct {
	heavy bool
	// processes is the most that have run at once on one card.
	processes int
	// These fade by the second: the time that it had work, the part of that in which it
	// was light, the GPU time that it used, and how often it synchronised.
	active, light, used, waits float64
}

// delay gives the part of its time that it would spend waiting for that many other contexts' turns.
func (h *habits) delay(contexts int) float64 {
	return min(max(h.waits, 1)*turn.Seconds()*float64(contexts)/max(h.active, 1e-9), 1)
}

// sum gives what a tenant did on all of its cards. Its GPU time follows the card that holds it up:
// the one that has served it least, of those on which it is heavy. If there is none, it follows the busiest.
func (c *contender) sum() (all activity) {
	least, most, refund := time.Duration(math.MaxInt64), time.Duration(math.MinInt64), time.Duration(0)
	for _, p := range c.parts {
		all.running, all.waits = max(all.running, p.running), max(all.waits, p.waits)
		all.heavy, all.waiting, all.stuck = all.heavy || p.heavy, all.waiting || p.waiting, all.stuck || p.stuck
		if most, refund = max(most, p.used+min(p.ahead, 0)), min(refund, p.used); p.heavy && p.running > 0 {
			least = min(least, p.used+p.ahead)
		}
	}
	if least == math.MaxInt64 {
		least = most
	}
	all.used = max(least, refund)
	for _, p := range c.parts {
		p.ahead = min(max(p.ahead+p.used-all.used, -maxAdvance), maxAdvance)
	}
	return all
}

// observe takes in what the tenant did in dt.
func (c *contender) observe(dt time.Duration) {
	c.activity, c.unhinderedFor = c.sum(), c.unhinderedFor+dt
	busiest := slices.MaxFunc(c.parts, func(a, b *part) int { return cmp.Compare(a.used, b.used) })
	c.rate = c.rate*math.Exp(-dt.Seconds()) + busiest.used.Seconds()
	if c.running == 0 && !c.waiting {
		if c.idleFor, c.activeFor = c.idleFor+dt, 0; c.idleFor >= lately {
			c.habits = habits{}
		}
		dt = 0
	} else {
		c.idleFor, c.activeFor = 0, c.activeFor+dt
		c.habits.heavy, c.processes = c.heavy, max(c.processes, c.running)
	}
	h, kept := &c.habits, math.Exp(-dt.Seconds())
	h.active, h.used, h.waits = h.active*kept+dt.Seconds(), h.used*kept+c.used.Seconds(), h.waits*kept+float64(c.waits)
	if h.light *= kept; !h.heavy {
		h.light += dt.Seconds()
	}
}

// charge brings the balances up to date. A tenant pays for the time that a card stood idle while it kept
// others out, so no report wins it more than its share.
func (c *contender) charge(cards []card, dt time.Duration) {
	used, idle, others, contexts := c.used, dt, time.Duration(0), 1
	c.weight, c.floor = 1, 1
	for _, p := range c.parts {
		card := &cards[p.card]
		idle, others, contexts = min(idle+max(-used, 0), dt-card.used-card.switching), max(others, card.used+card.switching-p.used), max(contexts, card.processes)
		c.weight = min(c.weight, cmp.Or(max(c.guarantee, card.level[c.priority]), leastShare), cmp.Or(c.ceiling, 1))
		c.floor = min(c.floor, cmp.Or(c.guarantee, leastShare/float64(max(card.unguaranteed[c.priority], 1))))
	}
	c.delayed = c.delay(contexts)
	took := used
	if c.keepsOut {
		took += max(idle, 0)
	}
	c.chargeCeiling(took-used, dt)

	most := scale(maxDebt, 1/c.weight)
	if c.outranked() && c.promoted() {
		most = max(c.vruntime, scale(quantum, 1/c.weight)) // its guarantee is no debt to its peers
	}
	c.vruntime = min(c.vruntime+scale(took, 1/c.weight), most)

	// A light tenant could not use more time. It has had all that it did not spend waiting for others' turns.
	if !c.habits.heavy && !c.heldBack() {
		waited := min(scale(dt, c.delayed), max(others, 0))
		if c.idleFor > 0 || c.delayed*c.habits.used < leastGain*c.active {
			waited = 0
		}
		took = max(took, dt-waited)
	}
	c.chargeGuarantee(took, dt)
	c.settled = c.idleFor >= lately && c.vruntime == 0 && !slices.ContainsFunc(c.parts, func(p *part) bool { return p.spent > 0 })
}

// chargeCeiling counts the time that it left cards idle too, if it outranks their tenants: nothing else bounds that.
func (c *contender) chargeCeiling(idle, dt time.Duration) {
	if !c.outranks() {
		idle = 0
	}
	savings, left := c.savings(), maxDebt
	for _, p := range c.parts {
		if p.spent = min(max(p.spent+p.used+idle-scale(dt, c.ceiling), 0), savings+maxDebt); c.ceiling == 0 {
			p.spent = 0
		}
		left = min(left, savings-p.spent)
	}
	// It reopens with enough for a stretch of work, since each stop blurs the figures.
	c.overLimit = left < 0 || c.overLimit && left < min(scale(2*c.stretch(), c.ceiling), savings, 3*quantum)
}

func (c *contender) chargeGuarantee(took, dt time.Duration) {
	advance := min(scale(time.Second, c.floor), maxAdvance)
	least := min(c.owed, -advance)
	if c.closed {
		least = -maxDebt // for a long kernel
	}
	c.owed = min(max(c.owed+scale(dt, c.floor)-took, least), c.mostOwed())
	c.lagging = c.owed > -advance/2 || c.lagging && c.owed > -advance
	c.short = c.owed >= quantum || c.short && c.owed > 0
}

// savings gives how much of its ceiling it can save up. That lasts a busy tenant a second.
func (c *contender) savings() time.Duration {
	return scale(time.Second, c.ceiling*(1-c.ceiling))
}

func (c *contender) mostOwed() time.Duration {
	return max(scale(credit, c.floor), 2*quantum)
}

// stretch gives how long it should work once it has begun. Each of its processes and cards takes a moment to stop.
func (c *contender) stretch() time.Duration {
	if len(c.parts) > 1 {
		return 5 * quantum
	}
	return quantum * time.Duration(min(max(c.processes/2, 1), 4))
}

// shiftOrigins has vruntime count from the peer that is furthest behind, of those that wait for a card or are ahead.
// It never jumps, or one that is alone for an instant would be forgiven all that it owes the others.
func shiftOrigins(all []*contender, cards []card, dt time.Duration) {
	shifts := make([][priorities]*contender, len(cards))
	for _, c := range all {
		for _, p := range c.parts {
			last := &shifts[p.card][c.priority]
			if c.competes() && (c.waitsFor(p) || c.vruntime > 0 && p.running > 0) && (*last == nil || c.vruntime < (*last).vruntime) {
				*last = c
			}
		}
	}
	moves := make([]time.Duration, len(all))
	for i, c := range all {
		moves[i] = math.MaxInt64
		for _, p := range c.parts {
			if last := shifts[p.card][c.priority]; last != nil {
				moves[i] = min(moves[i], max(last.vruntime, 0), scale(2*dt, 1/last.weight))
			}
		}
		if moves[i] == math.MaxInt64 {
			moves[i] = dt
		}
	}
	for i, c := range all {
		c.vruntime = max(c.vruntime-moves[i], 0)
	}
}

func scale(d time.Duration, factor float64) time.Duration {
	return time.Duration(math.Round(float64(d) * factor))
}
