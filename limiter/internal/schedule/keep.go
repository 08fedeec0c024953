package schedule

import (
	"math"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// serviceAge is how long a share must have run before it is taken for a service.
const serviceAge = 2 * time.Hour

// keptRoom is a card's being kept for the first request that waits for it. Later ones may take only
// what that one would leave over, whichever of the card's tenants end first and let it start.
// They may also take any of it if their time limits end them before its latest start.
type keptRoom struct {
	waiter *Waiter
	// What later ones may take.
	memory  share.Bytes
	compute share.Percent
	// until is when time limits will have made room for the waiter, or zero if that is not known.
	until time.Time
}

func (k keptRoom) spares(g share.GPU) bool {
	return g.Cap <= max(k.memory, 0) && g.Compute <= max(k.compute, 0)
}

// lasts reports whether a waiter cannot expect a share to end. One that began while it waited must
// outlive that wait too, so jobs of any length hold it up only so often.
func (p *planner) lasts(s *Share, w *Waiter) bool {
	// A pod of higher priority may have the others evicted.
	if s.Ending || !s.Ends.IsZero() || s.ID == w.ID || w.Ask.PodPriority > 0 {
		return false
	}
	return s.Service || p.Now.Sub(s.Created) > serviceAge+max(s.Created.Sub(w.Since), 0)
}

// prospect says whether a part of a card can ever be had, and names a service that must end first.
func (p *planner) prospect(w *Waiter, card int, part share.GPU, image share.Bytes) (possible bool, service *Share) {
	c := &p.soon[card]
	closed := c.Problem != "" && (!c.Cordoned || w.GPUs == nil)
	if closed || c.MIG == nil && max(part.Cap, image) > c.Capacity() {
		return false, nil
	}
	memory, compute, unused := c.Capacity()-part.Cap, 100-part.Compute, c.Capacity()-image
	for _, s := range p.old[card] {
		if j := s.Index(c.UUID); !s.Leaving && p.lasts(s, w) {
			memory, compute, unused = memory-s.GPUs[j].Cap, compute-s.GPUs[j].Compute, unused-s.Uses[j]
			if service == nil || s.GPUs[j].Cap > service.Cap(c.UUID) {
				service = s
			}
		}
	}
	if memory >= 0 && (part.Compute == 0 || compute >= -admit.Rounding) && (image == 0 || unused >= 0) {
		service = nil
	}
	return true, service
}

// keepRoom keeps room for a waiter that cannot start, if that can be expected to gather, or else says why not.
func (p *planner) keepRoom(d *Decision) {
	w := d.Waiter
	if !w.Waits {
		return
	}
	cards, parts, count := p.wanted(w)
	possible, promising := make([]int, 0, share.MaxGPUs), make([]int, 0, share.MaxGPUs)
	var behind *Share
	for j := range cards {
		var image share.Bytes
		if w.Images != nil && w.Images[j] > parts[j].Cap {
			image = w.Images[j]
		}
		if ok, service := p.prospect(w, cards[j], parts[j], image); service != nil {
			possible, behind = append(possible, j), service
		} else if ok {
			possible, promising = append(possible, j), append(promising, j)
		}
	}
	switch promising = p.alike(w, promising); {
	case len(p.alike(w, possible)) < count:
		d.Reason = client.WaitCard
	case len(promising) < count:
		d.Reason, d.Behind = client.WaitService, behind.Owner
	case w.Class == Wake:
		p.keepForWake(d)
	default:
		p.keepCards(d, promising)
	}
}

// alike keeps those places in a waiter's reach whose cards have enough of their model among them.
func (p *planner) alike(w *Waiter, places []int) []int {
	if !w.reach.OneModel {
		return places
	}
	counts := map[string]int{}
	for _, j := range places {
		counts[p.soon[w.reach.Cards[j]].Model]++
	}
	return slices.DeleteFunc(places, func(j int) bool { return counts[p.soon[w.reach.Cards[j]].Model] < w.reach.Count })
}

// keepCards keeps the cards at some places in a request's reach, but for those that are kept already. If time limits
// tell which will have room first, it keeps only those, and leaves the rest to the next waiters.
func (p *planner) keepCards(d *Decision, places []int) {
	w := d.Waiter
	// One before it may yet take a card that it counts on.
	certain := !slices.ContainsFunc(places, func(j int) bool { return p.wantedBefore[w.reach.Cards[j]] })
	for _, j := range places {
		p.wantedBefore[w.reach.Cards[j]] = true
	}
	places = slices.DeleteFunc(places, func(j int) bool { return p.kept[w.reach.Cards[j]].waiter != nil })
	soonest, until := p.roomBy(w, places)
	if soonest != nil {
		places = soonest
	}
	for _, j := range places {
		kept := p.keptFor(w, w.reach.Cards[j], w.reach.Parts[j])
		kept.until = until
		p.kept[w.reach.Cards[j]] = kept
	}
	if soonest != nil && certain {
		d.LatestStart = until.Add(Grace)
	}
}

// wanted gives the cards that could serve a waiter, its part of each, and how many it needs.
func (p *planner) wanted(w *Waiter) (cards []int, parts []share.GPU, count int) {
	if w.GPUs == nil {
		return w.reach.Cards, w.reach.Parts, w.reach.Count
	}
	p.onCards(w.GPUs, func(card, _ int) { cards = append(cards, card) })
	return cards, w.GPUs, len(w.GPUs)
}

func (p *planner) keptFor(w *Waiter, card int, part share.GPU) keptRoom {
	c, kept := &p.soon[card], keptRoom{waiter: w, compute: 100}
	if part.Compute > 0 {
		kept.compute = 100 - c.Compute - c.WakingCompute - part.Compute
	}
	if c.MIG == nil {
		var caps []share.Bytes // that may go
		for i := range p.Shares {
			if s := &p.Shares[i]; s.Index(c.UUID) >= 0 && !s.Parked && !s.Ending && !s.Leaving && !p.lasts(s, w) {
				caps = append(caps, s.Cap(c.UUID))
			}
		}
		kept.memory = leftOver(part.Cap-c.Balance(), caps)
	}
	return kept
}

// keepForWake keeps all that a waking tenant needs from everyone after it.
func (p *planner) keepForWake(d *Decision) {
	w := d.Waiter
	if d.Start == nil && w.granted == nil {
		p.onCards(w.GPUs, func(card, j int) {
			p.soon[card].Waking += w.GPUs[j].Cap
			p.soon[card].WakingCompute += w.GPUs[j].Compute
		})
	}
	p.keepImage(w)
}

// keepImage keeps what a waking tenant must borrow from being booked.
func (p *planner) keepImage(w *Waiter) {
	if w.Class != Wake {
		return
	}
	p.onCards(w.GPUs, func(card, j int) {
		loan, unused := p.lacks(w, j)
		p.soon[card].Waking += loan
		p.soon[card].Unused -= unused
	})
	p.settle()
}

// keepQuota has later requests wait behind one that is over their quota, if that can be expected to come free.
func (p *planner) keepQuota(w *Waiter) {
	if !w.Waits || p.quotaIsKept(w) {
		return
	}
	lasting := map[string]admit.Total{}
	for i := range p.Shares {
		if s := &p.Shares[i]; p.lasts(s, w) {
			lasting[s.User] = lasting[s.User].With(s.GPUs)
		}
	}
	var possible []int
	for j, card := range w.reach.Cards {
		if ok, service := p.prospect(w, card, w.reach.Parts[j], 0); ok && service == nil {
			possible = append(possible, j)
		}
	}
	if len(p.alike(w, possible)) >= w.reach.Count && p.Policy.OverQuota(w.user(), lasting, lasting[w.user()].With(w.least()), p.now) == nil {
		p.keptQuotas[p.excess(w, w.least()).Payer] = true
	}
}

// leftOver gives the least by which the sum of some of caps passes lacking, or 0 if none is known to.
func leftOver(lacking share.Bytes, caps []share.Bytes) share.Bytes {
	if lacking <= 0 {
		return -lacking
	}
	const mostSums = 1024
	least := share.Bytes(math.MaxInt64)
	sums := []share.Bytes{0} // those that fall short
	for _, size := range caps {
		for _, sum := range sums {
			if sum += size; sum >= lacking {
				least = min(least, sum-lacking)
			} else {
				sums = append(sums, sum)
			}
		}
		slices.Sort(sums)
		if sums = slices.Compact(sums); len(sums) > mostSums {
			return 0
		}
	}
	if least == math.MaxInt64 {
		return 0
	}
	return least
}
