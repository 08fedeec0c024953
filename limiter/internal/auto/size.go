// Package auto keeps the caps of the shares with memory=auto in step with what their tenants allocate.
//
// Such a cap is a booking like any other, so it grows only by the scheduler's leave: never into a guarantee,
// into room that is kept for the queue, or past a quota. While nobody waits it runs ahead of the tenant, so that few
// allocations have to ask. Whoever needs that headroom has it taken back first.
//
// A cap falls in the page before the accounts are read, and a library adds to its account before it
// reads the cap. So either the library backs out and asks, or the cap stays above what it has taken.
package auto

import (
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// A cap that grows takes as much again as it needs, within these bounds.
	leastAhead, mostAhead = share.GiB, 4 * share.GiB
	// restingAhead is what a tenant that has stopped growing keeps beyond its need.
	restingAhead = 256 * share.MiB
	// rounding is what the driver and Need may add to an allocation of all that is free.
	rounding = 4 * share.MiB
)

// Need gives the least cap under which a library lets its tenant hold so much.
func Need(held share.Bytes) share.Bytes {
	if held == 0 {
		return 0
	}
	return (held + min(held/15, borrow.KeptBack) + 2*share.MiB) / share.MiB * share.MiB
}

// room is the node as far as it bounds growth. It is an estimate, for headroom and for what programs are told; a plan decides.
type room struct {
	cards  []admit.Card
	kept   []schedule.Kept // nil while nobody waits
	totals map[string]admit.Total
	policy admit.Policy
}

// more gives how far a share's cap on its i-th card could grow, and how much of that a borrower would have to give back.
func (r room) more(s *share.Share, i int) (more, borrowed share.Bytes) {
	c, err := admit.Find(r.cards, s.GPUs[i].UUID)
	if err != nil {
		return 0, 0
	}
	if c.Index < len(r.kept) {
		c.Waking = r.kept[c.Index].Waking
		more = min(c.FreeFor(s), r.kept[c.Index].Spare)
	} else {
		more = c.FreeFor(s)
	}
	for _, payer := range r.policy.Payers(s.User) {
		has := r.policy.Status(payer, r.totals, r.cards)
		if has.MemoryQuota != nil {
			more = min(more, *has.MemoryQuota-has.Memory)
		}
		if has.MemoryLimitQuota != nil {
			more = min(more, *has.MemoryLimitQuota-has.MemoryLimit)
		}
	}
	more = max(min(more, s.Reach(i)-s.GPUs[i].Cap), 0)
	return more, max(more-max(c.FreeFor(s)-c.Borrowed, 0), 0)
}

// release counts some of a share's cap on its i-th card as not booked.
func (r room) release(s *share.Share, i int, size share.Bytes) {
	for j := range r.cards {
		if r.cards[j].UUID == s.GPUs[i].UUID {
			r.cards[j].Booked -= size
		}
	}
	total := r.totals[s.User]
	total.Memory, total.MemoryLimit = total.Memory-size, total.MemoryLimit-size
	r.totals[s.User] = total
}
