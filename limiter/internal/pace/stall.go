package pace

import "time"

const (
	// firstPatience is how long one of a tenant's cards may end no work after another has stopped at its gate.
	firstPatience = 2 * time.Millisecond
	mostPasses    = 64
	// drainTime is how long a gate stays closed on a tenant that says that it is stuck.
	drainTime = 250 * time.Millisecond
)

// stall is what is remembered while a tenant's gates are closed.
//
// A kernel that is running may be waiting for a launch that is held, as a collective does for its
// other ranks. It would spin for good, at the tenant's cost. So the cards that have stopped get a few
// launches at a time, until the others stop too. If that makes them change places, the patience
// doubles: it soon outlasts any kernel that was merely long.
type stall struct {
	closedFor, forcedOpen time.Duration
	// stopped are the cards that have been given passes at this patience.
	stopped          cardSet
	patience, waited time.Duration
	given            uint32
}

// setGate closes the tenant's gates if they should be, but never so that it cannot finish what it has queued.
func (c *contender) setGate(closed bool, dt time.Duration) {
	// A wait within one card shows only when the library finds its work very late.
	if c.forcedOpen = max(c.forcedOpen-dt, 0); c.stuck && c.waiting && c.closedFor >= drainTime {
		c.forcedOpen = quantum
	}
	if c.closed = closed && c.forcedOpen == 0; !c.closed {
		c.stall = stall{forcedOpen: c.forcedOpen}
		for _, p := range c.parts {
			p.passes = 0
		}
		return
	}
	c.closedFor += dt

	var stopped cardSet
	for _, p := range c.parts {
		if p.waiting && p.running == 0 {
			stopped |= 1 << p.card
		} else if p.advanced && c.stopped&(1<<p.card) == 0 {
			c.waited = 0
		}
	}
	switch {
	case c.running == 0:
		c.patience = 0
	case stopped == 0:
	case c.patience == 0 || c.given > 0 && stopped&^c.stopped != 0:
		c.stopped, c.patience, c.waited, c.given = 0, max(2*c.patience, firstPatience), 0, 0
	case c.waited < c.patience:
		c.waited += dt
	default:
		more := min(1+c.given/2, mostPasses)
		c.stopped, c.waited, c.given = c.stopped|stopped, c.patience-shortPause, c.given+more
		for _, p := range c.parts {
			if stopped&(1<<p.card) != 0 {
				p.passes += more
			}
		}
	}
}
