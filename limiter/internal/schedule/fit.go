package schedule

import (
	"cmp"
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// fit gives what a waiter would book on cards, or nil. If only kept room is in its way, it gives for whom that is kept.
func (p *planner) fit(w *Waiter, cards []admit.Card) (gpus []share.GPU, keptFrom []*Waiter) {
	switch {
	case w.GPUs != nil:
		return p.fitOwnCards(w, cards)
	case p.count >= admit.MaxShares:
		return nil, nil
	case w.Class == Placed:
		gpus, _ = admit.Place(w.Ask, cards, p.Policy)
		return gpus, nil
	}
	var allowed []admit.Card
	for j, i := range w.reach.Cards {
		c, part := &cards[i], w.reach.Parts[j]
		// A percentage is more of the quota on one card than on another.
		if !p.Policy.Serves(c, &w.Ask.Request, part) || !p.withinQuota(w, []share.GPU{part}) {
			continue
		}
		if kept := p.kept[i]; kept.waiter == nil || c.MIG == nil && (kept.spares(part) || p.endsBy(w, kept.until)) {
			allowed = append(allowed, *c)
		} else {
			keptFrom = append(keptFrom, kept.waiter)
		}
	}
	if len(allowed) >= w.reach.Count {
		gpus = admit.Choose(w.Ask, w.reach.Count, allowed, p.Policy)
	}
	if gpus != nil || len(allowed)+len(keptFrom) < w.reach.Count {
		return gpus, nil
	}
	return nil, keptFrom
}

// fitOwnCards is fit for a share that exists. What does not grow needs no room, even on a card that is overfull.
func (p *planner) fitOwnCards(w *Waiter, cards []admit.Card) (gpus []share.GPU, keptFrom []*Waiter) {
	if w.granted != nil {
		return w.GPUs, nil
	}
	own := p.shares[w.ID]
	free := func(c *admit.Card) share.Bytes {
		if own != nil && (w.Class == Growth || c.Cordoned) {
			return c.FreeFor(own.Share)
		}
		return c.Free()
	}
	for j, g := range p.more(w, w.GPUs) {
		i, known := p.index[g.UUID]
		switch {
		case g.Cap == 0 && g.Compute == 0:
		case !known || cards[i].MIG != nil || g.Cap > max(free(&cards[i]), 0) || !cards[i].Guarantees(g.Compute),
			w.Class == Wake && w.Images[j] > cards[i].Capacity():
			return nil, nil
		case w.Class == Growth && p.kept[i].waiter != nil && !p.kept[i].spares(g):
			keptFrom = append(keptFrom, p.kept[i].waiter)
		}
	}
	if keptFrom != nil {
		return nil, keptFrom
	}
	return w.GPUs, nil
}

// lacks gives what a waking tenant must borrow on one of its cards, and how much of that card must be unused for it.
func (p *planner) lacks(w *Waiter, j int) (loan, unused share.Bytes) {
	if w.Images == nil || w.Images[j] <= w.GPUs[j].Cap {
		return 0, 0
	}
	unused = w.Images[j] + borrow.KeptBack
	if own := p.shares[w.ID]; own != nil && !own.Parked {
		unused -= own.Uses[j]
	}
	return w.Images[j] - w.GPUs[j].Cap, unused
}

// imageFits reports whether cards have enough unused memory for all that a waking tenant held.
func (p *planner) imageFits(w *Waiter, cards []admit.Card) bool {
	fits := true
	p.onCards(w.GPUs, func(card, j int) {
		loan, unused := p.lacks(w, j)
		fits = fits && (loan == 0 || unused <= cards[card].Unused)
	})
	return fits
}

// fewestParks gives idle tenants whose leaving lets a waiter start, none of which could stay, and what it then gets.
// booked means that this plan has given it its guarantee already.
func (p *planner) fewestParks(w *Waiter, booked bool) (parks []*Share, gpus []share.GPU) {
	fits := func(cards []admit.Card) bool {
		if gpus = w.GPUs; !booked {
			gpus, _ = p.fit(w, cards)
		}
		return gpus != nil && p.imageFits(w, cards)
	}
	without := func(gone []*Share) []admit.Card {
		cards := slices.Clone(p.soon)
		for _, s := range gone {
			p.remove(cards, s)
		}
		return cards
	}
	if fits(p.soon) {
		return nil, gpus
	}
	if len(p.idle) == 0 {
		return nil, nil
	}
	if p.ifParked == nil {
		p.ifParked = without(p.idle)
	}
	if !fits(p.ifParked) {
		return nil, nil
	}
	idle := slices.DeleteFunc(slices.Clone(p.idle), func(s *Share) bool { return s.Image > p.HostMemory || s.ID == w.ID })
	for fits(without(idle)) {
		count := 1
		for !fits(without(idle[:count])) {
			count++
		}
		parks = slices.Clone(idle[:count])
		var images share.Bytes
		for i, s := range slices.Backward(idle[:count]) {
			if rest := slices.Delete(slices.Clone(parks), i, i+1); fits(without(rest)) {
				parks = rest
			} else {
				images += s.Image
			}
		}
		if images <= p.HostMemory && fits(without(parks)) {
			return parks, gpus
		}
		largest := slices.MaxFunc(parks, func(a, b *Share) int { return cmp.Compare(a.Image, b.Image) })
		idle = slices.DeleteFunc(idle, func(s *Share) bool { return s == largest })
	}
	return nil, nil
}

// totalWith gives the total of a waiter's user, if the waiter books gpus.
func (p *planner) totalWith(w *Waiter, gpus []share.GPU) admit.Total {
	total, own := p.Totals[w.user()], p.shares[w.ID]
	if own == nil {
		return total.With(gpus)
	}
	return total.Grown(own.GPUs, gpus)
}

func (p *planner) payersOf(w *Waiter) []admit.Payer {
	payers, known := p.payers[w.user()]
	if !known {
		payers = p.Policy.Payers(w.user())
		p.payers[w.user()] = payers
	}
	return payers
}

// excess gives the quota that a waiter would pass by booking gpus, or nil.
func (p *planner) excess(w *Waiter, gpus []share.GPU) *admit.Excess {
	if len(p.payersOf(w)) == 0 {
		return nil
	}
	return p.Policy.OverQuota(w.user(), p.Totals, p.totalWith(w, gpus), p.now)
}

func (p *planner) withinQuota(w *Waiter, gpus []share.GPU) bool {
	return p.excess(w, gpus) == nil
}

// least gives the smallest share that a waiter could have.
func (w *Waiter) least() []share.GPU {
	if w.GPUs != nil {
		return w.GPUs
	}
	return w.reach.Least
}

// mayTakeQuota is false for a request that is over a quota, or behind one that is over the same.
func (p *planner) mayTakeQuota(w *Waiter) bool {
	return (w.Class != Request || w.Ask.Request.Memory.Auto || !p.quotaIsKept(w)) && p.withinQuota(w, w.least())
}

func (p *planner) quotaIsKept(w *Waiter) bool {
	return slices.ContainsFunc(p.payersOf(w), func(payer admit.Payer) bool { return p.keptQuotas[payer] })
}

// explain says in full why a waiter cannot start, if it wants to know.
func (p *planner) explain(d *Decision) {
	w := d.Waiter
	if !w.curious || w.Class == Wake {
		return
	}
	owner, wanted := w.Ask.Owner, w.Ask.Request.Memory.String()
	if w.Class == Growth {
		wanted = "more"
	}
	switch {
	case d.Reason == client.WaitQuota:
		why := fmt.Sprintf("the quota of user %.64q, or of a group of that user's, is needed for an earlier request, or is too small on the cards that have room", w.user())
		if over := p.excess(w, w.least()); over != nil {
			why = over.String()
		}
		d.Why = fmt.Sprintf("%v would be over a quota: %s. Ask for less, or end another of the user's shares.", owner, why)
	case d.Reason == client.WaitTurn:
		d.Why = fmt.Sprintf("the free room is kept for a request that waits in the queue, so %v cannot have %s. "+
			"Take a turn by asking with wait, or see the queue with `gpu-shared status`.", owner, wanted)
	case w.Class == Growth && p.shares[w.ID] != nil:
		own, without := p.shares[w.ID], slices.Clone(p.now)
		p.remove(without, own)
		d.Why = admit.GrowthRefusal(own.Share, w.GPUs, without, p.Policy)
	case p.count >= admit.MaxShares:
		d.Why = fmt.Sprintf("this node has %d shares, which is the most; wait for one to end", admit.MaxShares)
	default:
		d.Why = fmt.Sprintf("the room that %v needs is still being freed; try again", owner)
		if _, err := admit.Place(w.Ask, p.now, p.Policy); err != nil {
			d.Why = err.Error()
		}
	}
}
