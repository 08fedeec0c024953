package watchdog

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// askingPeriod is the time between samples while a tenant waits for memory.
	askingPeriod = 10 * time.Millisecond
	// trimGrace is the least time that borrowers have to give memory back before one is killed.
	trimGrace = 100 * time.Millisecond
	// trustTime is how long a borrower's page may then show memory that no process of it holds.
	trustTime = time.Second
	// parkGrace is how long a borrower may take to be parked. A library waits a minute for its memory.
	parkGrace = 45 * time.Second
	// recentTime is how long a borrower keeps a lease that it has stopped using.
	recentTime = time.Second
)

// lending is the state of borrowing on a card.
type lending struct {
	// on is set while any tenant may borrow, or has a lease.
	on, asking bool
	shortSince time.Time
	accounts   []pages.Account // scratch
}

// lend carries out one round of package borrow's rules, after a sample.
func (w *Watcher) lend(now time.Time) {
	l := &w.lending
	// With no figures or no kills, what is lent could not be taken back.
	able := w.unable == nil && w.last.blind == nil && !w.options.ReportOnly
	mayBorrow := slices.ContainsFunc(w.granted, func(m *meter) bool { return m.limit > m.guarantee })
	if l.asking = false; !l.on || !mayBorrow && !slices.ContainsFunc(w.granted, func(m *meter) bool { return m.pages.Lease(m.gpu) != 0 }) {
		l.on = false
		return
	}
	tenants := make([]borrow.Tenant, len(w.granted))
	for i, m := range w.granted {
		tenants[i] = w.standing(m, now)
		l.asking = l.asking || tenants[i].Want > 0 && m.tenant.Checkpoint.State == "" || tenants[i].Claim > 0 && tenants[i].Lease < m.guarantee
	}
	card := w.capacity()
	targets, short, plain := borrow.Leases(card, tenants)
	if !able || plain && !mayBorrow {
		for _, m := range w.granted {
			m.pages.SetLease(m.gpu, 0)
			m.pages.RenewLease(m.gpu, now, true)
		}
		return
	}

	for i, m := range w.granted {
		if t := &tenants[i]; t.Waits && (targets[i] < t.Lease || m.pages.Lease(m.gpu) == 0) {
			m.pages.SetLease(m.gpu, max(min(targets[i], t.Lease), 1))
			*t = w.standing(m, now)
		}
	}
	if !plain {
		targets = borrow.Raise(card, tenants, targets)
	}
	pending := w.askForCaches(card, tenants, now)
	for i, m := range w.granted {
		if tenants[i].Waits {
			m.pages.SetLease(m.gpu, max(targets[i], 1)) // with 0, an auto share would have whatever it books next
		}
		if m.limit > m.guarantee {
			m.pages.RenewLease(m.gpu, now, card.Returning == 0 && !pending.beforeRefusal)
		}
	}

	if !pending.beforeKill && borrow.OwnerWaits(card, tenants) && w.takeBackFromForks(tenants, now) {
		return
	}
	if short == 0 {
		l.shortSince = time.Time{}
		return
	}
	l.asking, l.shortSince = true, cmp.Or(l.shortSince, now)
	if waited := now.Sub(l.shortSince); waited >= trimGrace && !pending.beforeKill {
		if waited < parkGrace {
			w.parkBorrowers(card, tenants)
		}
		w.takeBack(card, tenants)
	}
}

// capacity gives what processes with no share here leave of the card.
func (w *Watcher) capacity() (card borrow.Card) {
	others := share.Bytes(0)
	if w.snapshot.unlisted >= minUnlisted {
		others = w.snapshot.unlisted
	}
	for p := range w.snapshot.all {
		switch m := w.meters[p.share]; {
		case !p.live() && !p.overdue:
			card.Returning += p.memory
		case !p.live() || m == nil || m.gpu < 0:
			others += p.memory
			if m != nil && m.strands(p) {
				card.Stranded += p.memory
			}
		}
	}
	card.Capacity = w.Usable - max(others-w.Reserve, 0)
	return card
}

// standing reads a tenant's page anew. What the page says counts only up to the tenant's limit.
func (w *Watcher) standing(m *meter, now time.Time) borrow.Tenant {
	t := borrow.Tenant{
		Guarantee: m.guarantee, Limit: m.limit, Priority: m.tenant.Share.Priority.Rank(), Lease: cmp.Or(m.pages.Lease(m.gpu), m.guarantee),
		Waits: m.tenant.Lends && m.sample.Strays == 0 && (m.tenant.State == client.StatePreparing || !m.pages.Lost()),
	}
	bySlot := map[int]*member{}
	for _, p := range m.members {
		if bySlot[p.slot] == nil || p.live() {
			bySlot[p.slot] = p
		}
	}
	charged, managed := m.sample.Strays, share.Bytes(0)
	w.lending.accounts = w.reader.Accounts(w.lending.accounts[:0], m.pages, m.gpu)
	for _, a := range w.lending.accounts {
		p := bySlot[a.Slot]
		if known := p != nil && p.inner.PID == a.PID; known && !p.live() || !known && !m.pages.Alive(a.Slot) {
			continue // its memory counts as returning
		} else if known {
			p.managed, managed = a.Managed, managed+a.Managed
		}
		charged, t.Claim, t.Want = charged+m.pages.Charge(m.gpu, a), t.Claim+a.Claim, t.Want+a.Want
	}
	listed := m.usage().memory
	killable := max(listed, min(listed+managed, m.limit))
	if t.Allocated = max(listed, min(charged, m.limit)); !w.lending.shortSince.IsZero() && now.Sub(w.lending.shortSince) > trustTime {
		t.Allocated = min(t.Allocated, max(killable, m.guarantee))
	}
	// A tenant that is to wake asks for its image as a library asks for an allocation. It takes no loan back to borrow.
	switch image := min(m.tenant.Checkpoint.Size(w.Card.UUID), m.limit); {
	case m.tenant.State != client.StateWaking || m.pages.Order().Step() != pages.Stay:
		t.Allocated = max(t.Allocated, image)
	case image <= m.guarantee:
		t.Allocated, t.Claim = listed, image
	default:
		t.Allocated, t.Want = listed, image
	}
	if inUse := min(t.Allocated+t.Want, t.Lease); inUse >= m.recent || now.Sub(m.recentAt) > recentTime {
		m.recent, m.recentAt = inUse, now
	}
	if t.Recent = m.recent; !t.Waits && m.pages.Lease(m.gpu) != 0 {
		// One of its processes goes around the library, and the others still obey the lease.
		t.Waits, t.Claim = true, m.guarantee
	}
	return t
}

// parkBorrowers has those parked that allow it, until the owners' claims can be met. It counts their memory as back.
func (w *Watcher) parkBorrowers(card borrow.Card, tenants []borrow.Tenant) {
	candidates, why := slices.Clone(tenants), "it had borrowed, and "+w.claimant(tenants)
	for i, m := range w.granted {
		if m.tenant.State == client.StateParking {
			tenants[i].Allocated = 0
		}
		if m.tenant.State == client.StateParking || m.tenant.Share.ParkAfterSeconds == 0 {
			candidates[i].Allocated = 0
		}
	}
	for i := borrow.Victim(candidates); i >= 0; i = borrow.Victim(candidates) {
		if _, short, _ := borrow.Leases(card, tenants); short == 0 {
			return
		}
		if candidates[i].Allocated = 0; w.park(w.granted[i].tenant.Share.ID, why) {
			tenants[i].Allocated = 0
		}
	}
}

// takeBack kills borrowers' processes until the owners' claims can be met.
func (w *Watcher) takeBack(card borrow.Card, tenants []borrow.Tenant) {
	for range tenants {
		_, short, _ := borrow.Leases(card, tenants)
		i := borrow.Victim(tenants)
		if short == 0 || i < 0 {
			return
		}
		m, t := w.granted[i], &tenants[i]
		var suspects []suspect
		for _, p := range m.members {
			if p.live() && w.stillIn(m, p) {
				suspects = append(suspects, suspect{pid: p.id.PID, memory: p.memory + p.managed})
			}
		}
		use := total(suspects)
		cause := w.loanCause(m, use, tenants)
		chosen := victims(max(m.guarantee, use-short), suspects)
		for _, victim := range chosen {
			if time.Now().After(m.quietUntil) {
				w.killVictim(m, victim, use, cause)
			}
		}
		w.activate(m, time.Now())
		if t.Allocated -= total(chosen); len(chosen) == 0 {
			return // what it has reserved is not on the card yet
		}
	}
}

func (w *Watcher) loanCause(m *meter, use share.Bytes, tenants []borrow.Tenant) string {
	return fmt.Sprintf("%v (share %s) held %v on %v, borrowing past its guarantee of %v, and %s",
		m.tenant.Share.Owner, m.tenant.Share.ID, use, w.Card, m.guarantee, w.claimant(tenants))
}

// claimant names the tenant that waits for most, or else the one that has least room left to grow.
func (w *Watcher) claimant(tenants []borrow.Tenant) string {
	first, firstNeed := -1, share.Bytes(0)
	for i, t := range tenants {
		need := t.Allocated + t.Owed() - t.Lease
		if t.Owed() == 0 || need <= 0 {
			continue
		}
		if first < 0 || cmp.Or(cmp.Compare(t.Claim, tenants[first].Claim), cmp.Compare(need, firstNeed)) > 0 {
			first, firstNeed = i, need
		}
	}
	if first < 0 {
		return "the card no longer had room for that beside the other shares' guarantees"
	}
	s := &w.granted[first].tenant.Share
	return fmt.Sprintf("%v (share %s) needed that memory back", s.Owner, s.ID)
}
