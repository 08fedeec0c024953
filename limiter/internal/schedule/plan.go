// Package schedule decides who gets room, and when. Whatever needs room is a Waiter: a request, a
// pod, a parked tenant that has called, or a share that is to grow. Plan is the one decision, and
// has no side effects. A Scheduler keeps the line, and carries each plan out.
//
// These always hold, and the simulation in this package's tests checks them:
//
//  1. No card is overbooked, and no quota is passed, by any route.
//  2. A tenant inside its guarantee is never refused memory or killed. Only guarantees that fit
//     together are booked; package borrow's rules take back whatever was lent of them.
//  3. Nobody is parked unless the same plan has room for the one for whom it is done. Where another
//     card would do with no harm to a borrower or an idle tenant, that card is chosen.
//  4. A waiter that could not start even if every other tenant left keeps no room from anyone.
//  5. Room is kept for a waiter only while it can be expected to gather: not behind a service. A
//     waking tenant waits for all that it held, and goes before every request.
//  6. Otherwise, whoever can start does start, and everyone starts in the end.
//  7. Among cards that are equally idle, a request takes the smallest that holds it. Several
//     cards are of one model, and a cordoned card takes no new share.
//  8. A request takes room that is kept for another only if that one can spare it, or if its time
//     limit ends it before that one's latest start.
//
// A container that restarts needs no plan: its last share has kept the room.
package schedule

import (
	"maps"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Grace is how long a waiter that does not wait is held for room that is on its way.
const Grace = 20 * time.Second

// State is the node at one moment.
type State struct {
	Now time.Time
	// Soon is Cards as they will be once the driver has let go of the tenants that have ended.
	Cards, Soon []admit.Card
	Shares      []Share
	Totals      map[string]admit.Total
	// HostMemory is what is left for parking.
	HostMemory share.Bytes
	Policy     admit.Policy
}

// Share is what a plan needs to know of a tenant.
type Share struct {
	*share.Share
	// Parked means that it books nothing on its cards, and Ending that it books nothing in State.Soon.
	Parked, Ending bool
	// Service means that its engine starts it again whenever it ends.
	Service bool
	// Ends is when it reaches its time limit, or zero if it has none or may be parked.
	Ends time.Time
	// Uses is what it holds on each of its cards, with the margin that is never lent.
	Uses []share.Bytes
	Parking
}

// Parking is how a tenant stands with package park.
type Parking struct {
	// IdleSince is set if it may be parked now. Image is the host memory that this would take.
	IdleSince time.Time
	Image     share.Bytes
	// Leaving means that it is being parked.
	Leaving bool
}

// Decision is what a plan has for one waiter.
type Decision struct {
	*Waiter
	// Start is what it may book now.
	Start []share.GPU
	// Coming means that its room is on its way, from Parks if there are any.
	Coming bool
	Parks  []share.ID
	Reason client.WaitReason
	// Behind is the service that is in its way, if Reason says so.
	Behind share.Owner
	// LatestStart is set if time limits will have made its room by then. No later request can take that.
	LatestStart time.Time
	// Why says it in full, for a waiter that is curious.
	Why string
	// Place counts from 1, among the Queued requests that wait.
	Place, Queued int
}

// Result is a plan.
type Result struct {
	Decisions []Decision
	// KeptFor are the waiters whose kept room another was denied.
	KeptFor []*Waiter
	Kept    []Kept
}

// Kept is what a plan keeps on one card for those who wait.
type Kept struct {
	// Waking is for tenants that are to wake.
	Waking share.Bytes
	// Spare is the most that a later waiter may take, whatever is free.
	Spare share.Bytes
	// Until is when a waiter counts on time limits to have made its room, if one does.
	Until time.Time
}

// planner goes down the line. A card in now never has more free than the same card in soon.
type planner struct {
	State
	Result
	now, soon    []admit.Card
	index        map[string]int
	shares       map[share.ID]*Share
	count        int // of shares
	kept         []keptRoom
	old          [][]*Share // by card: those that some waiter may take for services
	wantedBefore []bool     // by card: it could serve a request that waits
	endings      [][]ending // by card
	// keptQuotas are kept for the first request that is over them.
	keptQuotas map[admit.Payer]bool
	payers     map[string][]admit.Payer // by user, as far as they have been looked up

	idle     []*Share     // the longest idle first
	ifParked []admit.Card // soon, without all of idle; nil if that is to be worked out again
}

// Plan decides for each of the waiters, which come oldest first. It changes neither argument.
func Plan(state State, waiters []*Waiter) Result {
	p := newPlanner(state)
	for _, w := range waiters {
		if w.granted != nil {
			p.start(w, w.granted)
		}
	}
	p.Decisions = inOrder(waiters, p.Totals)
	place := 0
	for i := range p.Decisions {
		d := &p.Decisions[i]
		p.decide(d)
		if d.Class == Request && d.Waits && d.granted == nil {
			place++
			d.Place = place
		}
	}
	for i := range p.Decisions {
		p.Decisions[i].Queued = place
	}
	for i, c := range p.soon {
		kept := Kept{Waking: c.Waking, Spare: c.Usable}
		if p.kept[i].waiter != nil {
			kept.Spare, kept.Until = max(p.kept[i].memory, 0), p.kept[i].until
		}
		p.Kept = append(p.Kept, kept)
	}
	return p.Result
}

func newPlanner(state State) *planner {
	state.Totals = maps.Clone(state.Totals)
	p := &planner{
		State: state, now: slices.Clone(state.Cards), soon: slices.Clone(state.Soon), count: len(state.Shares),
		index: map[string]int{}, shares: map[share.ID]*Share{}, kept: make([]keptRoom, len(state.Cards)),
		keptQuotas: map[admit.Payer]bool{}, payers: map[string][]admit.Payer{},
		wantedBefore: make([]bool, len(state.Cards)), old: make([][]*Share, len(state.Cards)), endings: make([][]ending, len(state.Cards)),
	}
	for i, c := range state.Cards {
		p.index[c.UUID] = i
		p.soon[i].Unused = p.soon[i].Capacity()
	}
	for i := range state.Shares {
		s := &state.Shares[i]
		p.shares[s.ID] = s
		if s.Parked || s.Ending {
			continue
		}
		p.onCards(s.GPUs, func(card, j int) {
			if p.soon[card].Unused -= s.Uses[j]; s.Service || p.Now.Sub(s.Created) > serviceAge {
				p.old[card] = append(p.old[card], s)
			}
		})
		p.noteEnding(s.GPUs, s.Ends)
		if s.Leaving {
			p.remove(p.soon, s)
		} else if !s.IdleSince.IsZero() {
			p.idle = append(p.idle, s)
		}
	}
	slices.SortStableFunc(p.idle, func(a, b *Share) int { return a.IdleSince.Compare(b.IdleSince) })
	return p
}

// onCards calls f with the place in the node and in gpus of each card that the node has.
func (p *planner) onCards(gpus []share.GPU, f func(card, j int)) {
	for j, g := range gpus {
		if card, ok := p.index[g.UUID]; ok {
			f(card, j)
		}
	}
}

func (p *planner) decide(d *Decision) {
	w := d.Waiter
	switch {
	case w.absent:
		d.Reason = client.WaitCaller
		return
	case w.granted != nil && w.Class != Wake:
		return
	}
	if !p.mayTakeQuota(w) {
		d.Reason = client.WaitQuota
		p.keepQuota(w)
		p.explain(d)
		return
	}
	d.Reason = client.WaitRoom
	if p.startNow(d) {
		return
	}
	p.explain(d)
	if !p.startSoon(d) {
		p.keepRoom(d)
		d.Coming = !w.Waits && p.hasGrace(w) && slices.ContainsFunc(w.reach.Cards, func(i int) bool { return p.now[i].Unsettled })
	}
}

func (p *planner) hasGrace(w *Waiter) bool {
	return p.Now.Sub(w.Since) < Grace
}

func (p *planner) startNow(d *Decision) bool {
	w := d.Waiter
	gpus, keptFrom := p.fit(w, p.now)
	if gpus == nil {
		if keptFrom != nil {
			d.Reason, p.KeptFor = client.WaitTurn, append(p.KeptFor, keptFrom...)
		}
		return false
	}
	// A partition that is about to go may leave a better one than a new one would be.
	if part := gpus[0].Partition; part.Profile != "" && part.UUID == "" && p.hasGrace(w) {
		if later, _ := p.fit(w, p.soon); later != nil && later[0].Partition.Profile != "" && later[0] != gpus[0] {
			return false
		}
	}
	if !p.withinQuota(w, gpus) {
		d.Reason = client.WaitQuota
		return false
	}
	if w.granted == nil {
		d.Start, d.Reason = gpus, client.WaitTurn
		p.start(w, gpus)
	}
	// A borrower has its guarantee now, and goes on waiting for the rest of what it held.
	if !p.imageFits(w, p.soon) {
		return false
	}
	p.keepImage(w)
	return true
}

// startSoon finds room in what is being freed, and has idle tenants parked if that is not enough.
func (p *planner) startSoon(d *Decision) bool {
	w := d.Waiter
	if !w.Waits && !p.hasGrace(w) {
		return false
	}
	parks, gpus := p.fewestParks(w, d.Start != nil)
	if gpus == nil || !p.withinQuota(w, gpus) {
		return false
	}
	for _, s := range parks {
		p.remove(p.soon, s)
		p.idle = slices.DeleteFunc(p.idle, func(other *Share) bool { return other == s })
		p.HostMemory -= s.Image
		d.Parks = append(d.Parks, s.ID)
	}
	if d.Start == nil && w.granted == nil {
		p.book(w, gpus, p.soon)
	}
	p.keepImage(w)
	p.settle()
	d.Coming = true
	return true
}

// more gives what gpus book beyond what the waiter's own share books already.
func (p *planner) more(w *Waiter, gpus []share.GPU) []share.GPU {
	own := p.shares[w.ID]
	if own == nil || own.Parked {
		return gpus
	}
	more := slices.Clone(gpus)
	for i, has := range own.GPUs {
		more[i] = share.GPU{UUID: has.UUID, Cap: max(gpus[i].Cap-has.Cap, 0), Compute: max(gpus[i].Compute-has.Compute, 0)}
	}
	return more
}

// start counts gpus as booked now.
func (p *planner) start(w *Waiter, gpus []share.GPU) {
	p.book(w, gpus, p.now, p.soon)
	p.settle()
}

func (p *planner) book(w *Waiter, gpus []share.GPU, views ...[]admit.Card) {
	p.Totals[w.user()] = p.totalWith(w, gpus)
	if p.shares[w.ID] == nil {
		p.count++
		p.noteEnding(gpus, p.endOf(w))
	}
	more := p.more(w, gpus)
	p.onCards(more, func(card, j int) {
		if g := more[j]; g.Cap > 0 || g.Compute > 0 {
			for _, cards := range views {
				cards[card].Book(g)
			}
			p.kept[card].memory, p.kept[card].compute = p.kept[card].memory-g.Cap, p.kept[card].compute-g.Compute
		}
	})
}

// settle takes from now what has been promised in soon.
func (p *planner) settle() {
	p.ifParked = nil
	for i := range p.now {
		now, soon := &p.now[i], &p.soon[i]
		now.Waking, now.WakingCompute = soon.Waking, soon.WakingCompute
		now.Booked += max(now.Balance()-soon.Balance(), 0)
		now.Compute = max(now.Compute, soon.Compute)
		if now.Unsettled = now.Unsettled || soon.Unsettled; soon.Partitions == nil {
			now.Partitions = nil
		}
	}
}

// remove gives cards the room of a tenant that is parked.
func (p *planner) remove(cards []admit.Card, s *Share) {
	p.onCards(s.GPUs, func(card, j int) {
		c, g := &cards[card], s.GPUs[j]
		c.Booked, c.Compute, c.Unused = c.Booked-g.Cap, c.Compute-g.Compute, c.Unused+s.Uses[j]
	})
}
