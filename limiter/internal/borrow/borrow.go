// Package borrow decides who may use the memory of a card that is booked but idle. Every
// function takes values and returns values; the card's watchdog applies them.
//
// Each tenant has a lease: what its library lets it hold without asking. These always hold:
//
//  1. A library allocates only within its lease. It adds to its account first and reads the lease
//     afterwards. The watchdog lowers a lease first and reads the accounts afterwards. So either
//     the library backs out, or the watchdog sees the allocation.
//  2. A lease is raised only into memory that no tenant holds or has a lease on, and that the driver
//     has taken back from the dead. With 1, an allocation within a lease finds its memory on the card.
//  3. A tenant whose lease is below its guarantee waits for more, and is never refused. Its claim
//     comes before every loan, and loans are taken back until it is met.
//  4. Only a tenant that holds more than its guarantee is killed, and only after it has been asked
//     for the memory that it merely caches.
//
// Leases live in the tenants' pages and nowhere else, and each write keeps these rules. So the
// daemon may die at any step, and the next goes on from there.
package borrow

import (
	"cmp"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// Margin is how much of a tenant's unused guarantee is never lent. It is for
	// memory that arrives with no call that could wait, such as lazily loaded code.
	Margin = 512 * share.MiB
	// KeptBack is the most of a lease that the library keeps for such memory.
	KeptBack = 128 * share.MiB
)

// Tenant is a share on one card.
type Tenant struct {
	// Limit is the most that it may hold. It is the Guarantee, unless it may borrow.
	Guarantee, Limit share.Bytes
	Priority         int
	// Waits means that its library obeys a lease. Otherwise none of its guarantee is lent.
	Waits bool
	// Allocated is what it holds or is about to. Claim and Want are what it waits for besides, within its guarantee and beyond.
	Allocated, Claim, Want share.Bytes
	// Recent is the most that it has held lately.
	Recent share.Bytes
	Lease  share.Bytes
}

// Card is the memory that tenants can have. Returning is the part that dead processes still hold.
type Card struct {
	Capacity, Returning share.Bytes
	// Stranded is left out of Capacity, but is still a loan: a dead borrower's forks may keep it.
	Stranded share.Bytes
}

// Borrowed gives what the tenant holds beyond its guarantee.
func (t Tenant) Borrowed() share.Bytes {
	if t.Limit <= t.Guarantee {
		return 0 // an overrun, which the watchdog judges
	}
	return max(t.Allocated-t.Guarantee, 0)
}

// floor is what cannot be taken from the tenant without a kill.
func (t Tenant) floor() share.Bytes {
	if !t.Waits {
		return max(t.Allocated, t.Guarantee)
	}
	return t.Allocated
}

// Owed gives what the tenant has a right to now, beyond what it holds.
func (t Tenant) Owed() share.Bytes {
	if t.Allocated == 0 && t.Claim == 0 {
		return 0
	}
	return max(min(t.Guarantee, t.Allocated+t.Claim+Margin)-t.floor(), 0)
}

// wantsLease gives the lease under which its waiting calls would go ahead.
func (t Tenant) wantsLease() share.Bytes {
	return min(t.Allocated+t.Claim+t.Want+KeptBack, t.Limit)
}

// Leases gives the lease that each tenant should have, and how much must be taken back from borrowers.
// plain means that nothing is borrowed, so that each may have its guarantee whatever the card holds.
func Leases(card Card, tenants []Tenant) (leases []share.Bytes, short share.Bytes, plain bool) {
	leases = make([]share.Bytes, len(tenants))
	free, borrowed := card.Capacity-card.Returning, share.Bytes(0)
	short = -card.Capacity
	for i, t := range tenants {
		leases[i], borrowed = t.floor(), borrowed+t.Borrowed()
		free, short = free-leases[i], short+leases[i]+t.Owed()
	}
	raise := func(i int, to share.Bytes) {
		more := max(min(min(to, tenants[i].Limit)-leases[i], free), 0)
		leases[i], free = leases[i]+more, free-more
	}
	for i, t := range tenants {
		raise(i, t.floor()+t.Owed())
	}
	for i, t := range tenants {
		raise(i, min(t.Guarantee, Margin))
	}

	var borrowers []int
	for i, t := range tenants {
		if t.Limit > t.Guarantee {
			borrowers = append(borrowers, i)
		}
	}
	slices.SortStableFunc(borrowers, func(a, b int) int { return cmp.Compare(tenants[b].Priority, tenants[a].Priority) })
	for _, i := range borrowers {
		if t := tenants[i]; t.Want > 0 {
			if to := t.wantsLease(); to-leases[i] <= free {
				raise(i, to)
			}
		}
	}
	// So that a borrower seldom has to ask.
	for _, i := range borrowers {
		if t := tenants[i]; max(t.Allocated, t.Recent) > t.Guarantee || t.Want > 0 && leases[i] > t.Guarantee {
			raise(i, max(t.Allocated+t.Want, t.Recent)+Margin)
		}
	}
	for i, t := range tenants {
		raise(i, t.Guarantee)
	}
	for n, i := range borrowers {
		raise(i, leases[i]+free/share.Bytes(len(borrowers)-n))
	}

	plain = borrowed == 0 && card.Returning == 0 && card.Stranded == 0
	for i, t := range tenants {
		plain = plain && (t.Limit <= t.Guarantee || max(leases[i], t.Lease) <= t.Guarantee)
	}
	for i, t := range tenants {
		if leases[i] = min(max(leases[i], 1), t.Limit); plain {
			leases[i] = t.Guarantee
		}
	}
	return leases, min(max(short, 0), borrowed), plain
}

// OwnerWaits reports whether the card cannot give its tenants what they are owed, until more memory comes back.
func OwnerWaits(card Card, tenants []Tenant) bool {
	free, owed := card.Capacity-card.Returning, share.Bytes(0)
	for _, t := range tenants {
		free, owed = free-t.floor(), owed+t.Owed()
	}
	return owed > max(free, 0)
}

// Raise gives the leases to write, from those that the tenants have now towards those that they
// should have. Every lease that had to fall has fallen, and Allocated has been read again since.
func Raise(card Card, tenants []Tenant, targets []share.Bytes) []share.Bytes {
	leases, free := make([]share.Bytes, len(tenants)), card.Capacity-card.Returning
	for i, t := range tenants {
		leases[i], free = t.Lease, free-max(t.Lease, t.floor())
	}
	for _, owedOnly := range []bool{true, false} {
		for i, t := range tenants {
			to := targets[i]
			if owedOnly {
				to = min(to, t.floor()+t.Owed())
			}
			have := max(leases[i], t.floor())
			more := max(min(to-have, free), 0)
			leases[i], free = max(leases[i], min(have+more, to)), free-more
		}
	}
	return leases
}

// Wanted says which borrowers to ask for what they cache: all of them if an owner is short, and
// otherwise those whose memory could help another borrower to what it waits for.
func Wanted(card Card, tenants []Tenant) (wanted []bool, byOwner bool) {
	leases, short, _ := Leases(card, tenants)
	wanted = make([]bool, len(tenants))
	askAllBut := func(spared int) {
		for i, t := range tenants {
			wanted[i] = wanted[i] || i != spared && t.Borrowed() > 0
		}
	}
	if short > 0 {
		askAllBut(-1)
		return wanted, true
	}
	for i, t := range tenants {
		if t.Want > 0 && leases[i] < t.wantsLease() && fitsIfOthersEmpty(card, tenants, i) {
			askAllBut(i)
		}
	}
	return wanted, false
}

// fitsIfOthersEmpty reports whether a borrower would get what it wants if all that the others hold were cache.
func fitsIfOthersEmpty(card Card, tenants []Tenant, borrower int) bool {
	emptied := slices.Clone(tenants)
	for i, t := range emptied {
		if i != borrower && t.Borrowed() > 0 {
			emptied[i].Allocated, emptied[i].Want = 0, 0
		}
	}
	leases, _, _ := Leases(card, emptied)
	return leases[borrower] >= tenants[borrower].wantsLease()
}

// Victim gives the borrower of lowest priority that is furthest over its guarantee, or -1.
func Victim(tenants []Tenant) int {
	victim := -1
	for i, t := range tenants {
		if t.Borrowed() > 0 && (victim < 0 ||
			cmp.Or(cmp.Compare(t.Priority, tenants[victim].Priority), cmp.Compare(tenants[victim].Borrowed(), t.Borrowed())) < 0) {
			victim = i
		}
	}
	return victim
}
