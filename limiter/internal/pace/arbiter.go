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
	// mostStretch bounds how many times longer a tenant of many processes keeps it.
	mostStretch = 4
	// A tenant that asks for less than its share saves up GPU time for a burst:
	// at most maxCredit, and at most what its share earns in creditSpan.
	maxCredit  = 250 * time.Millisecond
	creditSpan = 2500 * time.Millisecond
	// maxDebt is the most GPU time that a tenant ever has to pay back.
	maxDebt = 5 * time.Second
	// minCharge is the part of the time for which a tenant keeps others out that it
	// is charged, however little it says it used. So no report can starve them.
	minCharge = 0.5
	// drainTime is how long work that was queued before a gate closed is believed to run.
	drainTime = 250 * time.Millisecond
	// lately is how long a tenant counts as having been active, or idle.
	lately = time.Second

	// The time between two rounds: while the card may fall idle at any moment, while a
	// tenant has work, and while all of them sleep.
	shortPause = 500 * time.Microsecond
	busyPause  = 2 * time.Millisecond
	sleepPause = 100 * time.Millisecond
)

// terms are what a tenant was granted on a card.
type terms struct {
	// These are fractions of the card's time. Zero means none.
	guarantee, ceiling float64
	priority           priority
	// These say whether another tenant of the card has a lower priority, or a higher one.
	outranks, outranked bool
}

// activity is what a tenant's processes report of the time since the last round.
type activity struct {
	// used is GPU time. It is negative when it corrects an earlier guess.
	used time.Duration
	// running counts its processes that have work on the card.
	running        int
	waiting, stuck bool
}

// history is what the arbiter remembers of a tenant.
type history struct {
	closed bool
	// vruntime is its GPU time over its weight, as in the kernel's scheduler. It counts
	// from that of the competitor of the same priority that is furthest behind.
	vruntime time.Duration
	// quota is the GPU time that its ceiling still allows, and overLimit that it has run out.
	quota     time.Duration
	overLimit bool
	// prepaid is recent use that counts towards minCharge. surplus is older use, which
	// only a correction can take back.
	prepaid, surplus time.Duration
	// competes is set if it has work that its ceiling allows.
	competes                      bool
	closedFor, idleFor, activeFor time.Duration
	// processes is the most that have run at once since it was last idle for a while.
	processes int
	// forcedOpen is how much longer its gate stays open because it is stuck.
	forcedOpen time.Duration
	// settled means that it is idle and owes nothing, so it could start again as a newcomer.
	settled bool
	precedence
}

// newcomer has all the credit that its terms allow.
var newcomer = history{vruntime: -time.Hour, quota: time.Hour, idleFor: lately, precedence: precedence{owed: -time.Hour}}

// contender is a throttled tenant of a card that is not asleep.
type contender struct {
	id share.ID
	terms
	activity
	history
}

// heldBack reports whether the tenant has work that it may not start.
func (c *contender) heldBack() bool {
	return c.waiting && c.closed
}

// round is the state of a card.
type round struct {
	contenders []contender
	// leader has the card for left more, if anyone has.
	leader share.ID
	left   time.Duration
}

// arbitrate gives the round that follows, once dt has passed in which each
// tenant did what its activity says. The gates to set are in their histories.
func arbitrate(r round, dt time.Duration) round {
	r.contenders = slices.Clone(r.contenders)
	exclusive := r.exclusiveTime(dt)
	for i := range r.contenders {
		r.contenders[i].age(dt)
	}
	classes := classify(r.contenders)
	challenged := false
	for i := range r.contenders {
		c := &r.contenders[i]
		competed, keptOut := c.competes, time.Duration(0)
		if c.id == r.leader {
			keptOut = exclusive
		}
		c.spend(dt, c.charge(classes.weight(c), scale(keptOut, minCharge)))
		c.competes = c.idleFor == 0 && !c.overLimit
		c.rerank(classes, max(c.used, keptOut), competed, dt)
		challenged = challenged || c.competes && !competed
	}

	top := r.topRank()
	leader := r.elect(top, challenged, dt)
	r.shiftOrigins(classes, dt)
	for i := range r.contenders {
		c := &r.contenders[i]
		class, weight := classes.of(c.priority), classes.weight(c)
		yields := leader != nil && (class.takesTurns || c.outranked) && c.yieldsTo(leader, weight)
		c.setGate(c.overLimit || c.rank < top || c.rank == top && yields, dt)
		c.settled = c.idleFor >= lately && c.quota >= c.fullQuota() && (class.active == 0 || c.vruntime <= -credit(weight))
	}
	return r
}

// exclusiveTime gives the part of dt for which the leader had the card while another waited for it.
func (r *round) exclusiveTime(dt time.Duration) time.Duration {
	keepsOut, sharers := false, 1
	for i := range r.contenders {
		if c := &r.contenders[i]; c.id != r.leader {
			keepsOut = keepsOut || c.heldBack() && !c.overLimit
			if c.closedFor < drainTime {
				sharers += c.running
			}
		}
	}
	if !keepsOut {
		return 0
	}
	return dt / time.Duration(sharers)
}

// elect sets and gives the leader, from those of the top rank. It gives nil if none has work.
func (r *round) elect(top rank, challenged bool, dt time.Duration) *contender {
	leader := r.find(r.leader)
	if leader != nil && (leader.rank != top || !leader.holdsCard()) {
		leader, r.leader = nil, ""
	}
	next := r.furthestBehind(func(c *contender) bool { return c.rank == top })
	r.left -= dt
	if next != nil && (leader == nil || !leader.competes || r.left <= 0 || challenged && next.activeFor <= dt) {
		leader, r.leader, r.left = next, next.id, next.turn()
	}
	return leader
}

// shiftOrigins lets vruntime's origin follow each priority's competitor that is furthest behind.
// It never jumps, or one that is alone for an instant would be forgiven all that it owes the others.
func (r *round) shiftOrigins(classes *classes, dt time.Duration) {
	for p := low; p <= high; p++ {
		shift, found := time.Duration(math.MaxInt64), (*contender)(nil)
		for i := range r.contenders {
			if c := &r.contenders[i]; c.priority == p && c.competes && c.vruntime < shift {
				shift, found = c.vruntime, c
			}
		}
		if found == nil {
			shift = 0
		} else {
			shift = min(max(shift, 0), scale(2*dt, 1/classes.weight(found)))
		}
		for i := range r.contenders {
			if c := &r.contenders[i]; c.priority == p {
				c.vruntime = max(c.vruntime-shift, -credit(classes.weight(c)))
			}
		}
	}
}

func (r *round) find(id share.ID) *contender {
	for i := range r.contenders {
		if r.contenders[i].id == id {
			return &r.contenders[i]
		}
	}
	return nil
}

// furthestBehind gives nil if none of those that it may choose from competes.
func (r *round) furthestBehind(among func(*contender) bool) (last *contender) {
	for i := range r.contenders {
		if c := &r.contenders[i]; c.competes && among(c) && (last == nil || c.behind(last)) {
			last = c
		}
	}
	return last
}

func (c *contender) age(dt time.Duration) {
	if c.running > 0 || c.waiting {
		c.idleFor, c.activeFor = 0, c.activeFor+dt
	} else {
		c.idleFor, c.activeFor = c.idleFor+dt, 0
	}
	if c.processes = max(c.processes, c.running); c.idleFor >= lately {
		c.processes = 0
	}
}

// turn gives how long the tenant should work at a stretch. Each process reports the end of its
// work a little late, so a tenant of many would be overcharged if it had to stop as often as others.
func (c *contender) turn() time.Duration {
	return quantum * time.Duration(min(max(c.processes/2, 1), mostStretch))
}

// charge raises the tenant's vruntime by its use, or by least if that is more.
// It gives what it had to add to the use.
func (c *contender) charge(weight float64, least time.Duration) (added time.Duration) {
	c.prepaid += c.used - least
	if c.used < 0 {
		c.prepaid, c.surplus = c.prepaid+min(c.surplus, -c.used), 0
	}
	added, excess := max(-c.prepaid, 0), max(c.prepaid-2*quantum, 0)
	c.prepaid, c.surplus = c.prepaid+added-excess, min(c.surplus+excess, maxDebt)
	most := scale(maxDebt, 1/weight)
	if c.promoted() {
		most = max(c.vruntime, scale(quantum, 1/weight)) // its guarantee is no debt to its peers
	}
	c.vruntime = min(c.vruntime+scale(c.used+added, 1/weight), most)
	return added
}

// fullQuota lasts a busy tenant less than a second, whatever its ceiling.
func (c *contender) fullQuota() time.Duration {
	return scale(time.Second, c.ceiling*(1-c.ceiling))
}

// spend sets the tenant's use against its ceiling. Nothing else bounds one that
// outranks its neighbours, so for that one it counts what charge added too.
func (c *contender) spend(dt, added time.Duration) {
	if c.ceiling == 0 {
		c.quota, c.overLimit = newcomer.quota, false
		return
	}
	if c.outranks {
		c.quota -= added
	}
	c.quota = min(max(c.quota+scale(dt, c.ceiling)-c.used, -maxDebt), c.fullQuota())
	// It reopens with enough for a stretch of work, since each change of tenant blurs the figures.
	c.overLimit = c.quota < 0 || c.overLimit && c.quota < min(scale(2*c.turn(), c.ceiling), c.fullQuota())
}

// yieldsTo reports whether the tenant has to leave the card to a leader of its own rank. One that
// would win a turn by asking need not ask, so a light service never waits. But below a higher
// priority only one may queue work at a time, since all that is queued delays the next request.
func (c *contender) yieldsTo(leader *contender, weight float64) bool {
	if c == leader || !leader.competes || !c.outranked && c.vruntime <= -credit(weight)/2 {
		return false
	}
	return c.competes || leader.behind(c)
}

// setGate closes the gate if it should be, but not for good on a stuck tenant:
// its running kernel may be waiting for the very launch that is held back.
func (c *contender) setGate(closed bool, dt time.Duration) {
	c.forcedOpen = max(c.forcedOpen-dt, 0)
	if c.stuck && c.waiting && c.closedFor >= drainTime {
		c.forcedOpen = quantum
	}
	if c.closed = closed && c.forcedOpen == 0; c.closed {
		c.closedFor += dt
	} else {
		c.closedFor = 0
	}
}

// pause gives how long the card may be left alone before the next round.
func (r *round) pause() time.Duration {
	pause := sleepPause
	leader := r.find(r.leader)
	for i := range r.contenders {
		switch c := &r.contenders[i]; {
		case c.heldBack() && !c.overLimit && leader != nil && leader.activeFor < lately:
			// A leader that was idle lately may be so again, and the card with it.
			return shortPause
		case c.idleFor == 0:
			pause = busyPause
		default:
			pause = min(pause, quantum)
		}
	}
	return pause
}

// credit gives how far behind a tenant may fall, in the unit of vruntime.
func credit(weight float64) time.Duration {
	return min(scale(maxCredit, 1/weight), creditSpan)
}

func scale(d time.Duration, factor float64) time.Duration {
	return time.Duration(math.Round(float64(d) * factor))
}
