package pace

import (
	"cmp"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// The time between two rounds: while a card may fall idle at any moment, while a
	// tenant has work, and while all of them sleep.
	shortPause = 500 * time.Microsecond
	busyPause  = 2 * time.Millisecond
	sleepPause = 100 * time.Millisecond
	// grace is how long a tenant that others delay keeps them out after it was first seen
	// idle, so that a gap inside one request does not let them in.
	grace = shortPause

	// A tenant lets those of lower priority run beside it if that delays it by at most mostDelay,
	// and if it needs at most mostUse of the card, so that it catches up in each of its turns.
	mostDelay, mostUse = 0.06, 1.0 / 3

	// A stream may queue from shortQueue to longQueue of work. It may run ceilingSlack past a ceiling, and pays that back.
	shortQueue, longQueue = 6 * time.Millisecond, 200 * time.Millisecond
	ceilingSlack          = 40 * time.Millisecond
)

// contender is a throttled tenant.
type contender struct {
	id share.ID
	terms
	parts []*part
	// slept is the time before this round in which nobody read its reports.
	slept time.Duration
	activity
	account
	// delayed is the part of its time that it would lose by sharing its cards.
	delayed float64

	// The last round's result. leads means that it took a card, and keepsOut that another waits for that.
	closed, leads, keepsOut bool
	stall
}

// card is what a round knows of one.
type card struct {
	// used is the GPU time of all its tenants, and switching the time that it lost between their contexts.
	used, switching time.Duration
	// processes is the most that any one of its tenants runs on it.
	processes int
	// By priority: what equalShare gives.
	level        [priorities]float64
	unguaranteed [priorities]int
	// By priority: the first tenant to keep those of other priorities off the card, and the first to keep its peers off too.
	leader, waiter [priorities]*contender
}

// arbitrate plays a round, after dt in which each tenant did what its reports say. It gives the time until the next.
func arbitrate(all []*contender, cardCount int, dt time.Duration) (pause time.Duration) {
	cards := survey(all, cardCount, dt)
	for _, c := range all {
		c.charge(cards, dt)
	}
	shiftOrigins(all, cards, dt)

	all = slices.Clone(all)
	slices.SortFunc(all, func(a, b *contender) int {
		return cmp.Or(cmp.Compare(b.rank(), a.rank()), cmp.Compare(a.place(), b.place()))
	})
	pause = sleepPause
	for _, c := range all {
		c.keepsOut = false
		leader := c.yieldsTo(cards)
		c.setGate(c.overLimit || leader != nil, dt)
		if c.leads = false; leader == nil && (!c.overLimit || c.running > 0 && len(c.parts) > 1) {
			c.take(cards)
		}
		if leader != nil && leader.guarantee > 0 && leader.short && c.idleFor == 0 {
			c.unhinderedFor = 0
		}
		if leader != nil && c.heldBack() && !c.overLimit {
			leader.keepsOut = true
		}
		pause = min(pause, c.pause(leader))
	}
	return pause
}

// pause gives how long a tenant that yields to leader, which may be nil, can be left alone.
func (c *contender) pause(leader *contender) time.Duration {
	// A leader that was idle lately may be so again, and the card with it.
	switch mayBeLetIn := leader != nil && c.heldBack() && !c.overLimit && leader.activeFor < lately; {
	case mayBeLetIn || c.closed && c.running > 0 && len(c.parts) > 1:
		return shortPause
	case c.idleFor < 5*quantum: // work that begins unseen is charged less exactly
		return busyPause
	default:
		return quantum
	}
}

// survey measures what each tenant did, and describes the cards.
func survey(all []*contender, count int, dt time.Duration) []card {
	cards, parts, peers := make([]card, count), make([][]*part, count), make([][priorities][]*contender, count)
	for _, c := range all {
		for _, p := range c.parts {
			p.read(dt, c.slept)
			parts[p.card] = append(parts[p.card], p)
		}
	}
	for i := range cards {
		cards[i].used, cards[i].switching = measure(parts[i], dt)
	}
	for _, c := range all {
		c.observe(dt)
		for _, p := range c.parts {
			if cards[p.card].processes = max(cards[p.card].processes, c.processes); c.idleFor < lately {
				peers[p.card][c.priority] = append(peers[p.card][c.priority], c)
			}
		}
	}
	for i := range cards {
		for p, peers := range peers[i] {
			cards[i].level[p], cards[i].unguaranteed[p] = equalShare(peers)
		}
	}
	return cards
}

// heldBack reports whether it has work that it may not start.
func (c *contender) heldBack() bool {
	return c.waiting && c.closed
}

// competes reports whether it has work that its ceiling allows.
func (c *contender) competes() bool {
	return c.idleFor == 0 && !c.overLimit
}

// waitsFor reports whether it would get more done if its peers left it that card: it has more work
// than its turns hold, or it synchronises so often that waiting for them leaves it short of its guarantee.
func (c *contender) waitsFor(p *part) bool {
	return p.heavy || c.short && !c.habits.heavy && c.idleFor <= grace
}

// suffers reports whether tenants of lower priority would delay it by too much.
func (c *contender) suffers() bool {
	return c.outranks() && c.idleFor <= grace && (c.delayed > mostDelay || c.habits.used > mostUse*c.active)
}

// rank is higher for those that go first. It is by priority, but a tenant that is short of its guarantee
// goes before all. One that lags behind it goes before all but the highest, so that it seldom gets that far.
func (c *contender) rank() int {
	switch {
	case c.competes() && c.short:
		return 2 * int(priorities)
	case c.competes() && c.lagging && c.outranked():
		return 2*int(c.highest) - 1
	default:
		return 2 * int(c.priority)
	}
}

func (c *contender) promoted() bool {
	return c.rank() > 2*int(c.priority)
}

// place is lower for those of a rank that go first: the furthest behind, but one that leads does so for a stretch.
func (c *contender) place() time.Duration {
	place, lead := c.vruntime, scale(c.stretch()/2, 1/c.weight)
	if c.promoted() {
		place, lead = scale(-c.owed, 1/c.floor), scale(c.stretch()/2, 1/c.floor)
	}
	if c.leads {
		place -= lead
	}
	return place
}

// take keeps those that come later off the cards that it needs.
func (c *contender) take(cards []card) {
	for _, p := range c.parts {
		card := &cards[p.card]
		if c.waitsFor(p) {
			c.leads, card.waiter[c.priority] = true, cmp.Or(card.waiter[c.priority], c)
		}
		if c.waitsFor(p) || c.suffers() {
			card.leader[c.priority] = cmp.Or(card.leader[c.priority], c)
		}
	}
}

// yieldsTo gives an earlier tenant for which it is held back, or nil.
func (c *contender) yieldsTo(cards []card) *contender {
	for _, p := range c.parts {
		for priority, leader := range cards[p.card].leader {
			if leader != nil && priority != int(c.priority) {
				return leader
			}
		}
		if peer := cards[p.card].waiter[c.priority]; peer != nil && !c.runsBeside(peer) {
			return peer
		}
	}
	return nil
}

// runsBeside reports whether it need not wait for a peer's stretch to end.
func (c *contender) runsBeside(peer *contender) bool {
	if c.outranked() && c.habits.heavy {
		return false // all that is queued delays the next request of higher priority
	}
	// One that asks for little never waits, and one that is often light could not make up for a wait.
	if c.rate < c.weight/2 || c.light > c.active/10 && c.rate < c.guarantee {
		return true
	}
	ahead := scale(c.vruntime-peer.vruntime, c.weight)
	switch {
	case peer.short:
		// Shares whose cards merely overlap may never all fit, one at a time on each.
		return c.cards != peer.cards && min(len(c.parts), len(peer.parts)) > 1 && c.owed > c.mostOwed()/2
	case c.cards&^peer.cards != 0:
		return true // its wait would leave its other cards idle, which only a guarantee is worth
	case len(peer.parts) > 1 && c.habits.heavy:
		return false // collectives spin while their ranks take turns with others
	default:
		return ahead <= 0 || !c.closed && ahead < c.stretch()/2
	}
}

// queueTime gives how much work a stream may queue, which no gate can hold any more. It is short only
// where another's guarantee has lately needed the tenant to stop, and then one that
// synchronises may add what it is owed: that covers its work on the CPU.
func (c *contender) queueTime() time.Duration {
	queue := longQueue
	if c.unhinderedFor < lately {
		if queue = shortQueue; c.habits.waits >= 1 {
			queue += max(c.owed, 0)
		}
	}
	if c.ceiling > 0 {
		queue = min(queue, scale(ceilingSlack, 1/(1-c.ceiling)))
	}
	return min(queue, longQueue)
}
