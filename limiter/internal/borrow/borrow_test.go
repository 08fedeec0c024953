package borrow

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	gi       = share.GiB
	capacity = 16 * gi
)

func TestWhoGetsWhat(t *testing.T) {
	owner := func(allocated, claim share.Bytes) Tenant {
		return Tenant{Guarantee: 12 * gi, Limit: 12 * gi, Waits: true, Allocated: allocated, Claim: claim}
	}
	borrower := func(allocated, want share.Bytes) Tenant {
		return Tenant{Guarantee: 2 * gi, Limit: 14 * gi, Waits: true, Allocated: allocated, Want: want}
	}
	old := owner(0, 0)
	old.Waits = false
	for name, c := range map[string]struct {
		card    Card
		tenants []Tenant
		want    string // the leases, and what is short
	}{
		"unbooked memory is on offer":       {Card{Capacity: capacity}, []Tenant{owner(gi, 0), borrower(gi, 0)}, "[12Gi 4Gi] 0"},
		"idle memory is lent":               {Card{Capacity: capacity}, []Tenant{owner(gi, 0), borrower(gi, 8*gi)}, "[6.5Gi 9.5Gi] 0"},
		"but not the margin":                {Card{Capacity: capacity}, []Tenant{owner(3*gi, 0), borrower(gi, 12*gi)}, "[12Gi 4Gi] 0"},
		"nor an older library's":            {Card{Capacity: capacity}, []Tenant{old, borrower(gi, 4*gi)}, "[12Gi 4Gi] 0"},
		"nor what the dead still hold":      {Card{Capacity: capacity, Returning: 8 * gi}, []Tenant{owner(gi, 0), borrower(gi, 6*gi)}, "[6.5Gi 1.5Gi] 0"},
		"a claim takes it back":             {Card{Capacity: capacity}, []Tenant{owner(gi, 8*gi), borrower(9*gi, gi)}, "[7Gi 9Gi] 2.5Gi"},
		"the dead need no second victim":    {Card{Capacity: capacity, Returning: 9 * gi}, []Tenant{owner(gi, 8*gi), borrower(3*gi, 0)}, "[4Gi 3Gi] 0"},
		"what forks keep is still a loan":   {Card{Capacity: 6 * gi, Stranded: 10 * gi}, []Tenant{owner(gi, 10*gi), borrower(gi, 0)}, "[5Gi 1Gi] 0"},
		"outsiders are no borrowers' fault": {Card{Capacity: 8 * gi}, []Tenant{owner(gi, 10*gi), borrower(gi, 0)}, "[12Gi 2Gi] 0"},
	} {
		if leases, short, _ := Leases(c.card, c.tenants); fmt.Sprint(leases, short) != c.want {
			t.Errorf("%s: got %v %v, want %s", name, leases, short, c.want)
		}
	}
}

func TestABorrowerIsAskedForItsCacheOnlyWhenThatCouldHelpAnother(t *testing.T) {
	tenant := func(limit, allocated, claim, want share.Bytes) Tenant {
		return Tenant{Guarantee: 4 * gi, Limit: limit, Waits: true, Allocated: allocated, Claim: claim, Want: want}
	}
	cached, small := tenant(capacity, 12*gi, 0, 0), tenant(capacity, gi, 0, 0)
	for name, c := range map[string]struct {
		tenants []Tenant
		want    string
	}{
		"nobody waits":                {[]Tenant{cached, small}, "[false false] false"},
		"an owner waits":              {[]Tenant{cached, small, tenant(4*gi, gi, 3*gi, 0)}, "[true false false] true"},
		"another borrower waits":      {[]Tenant{cached, small, tenant(capacity, gi, 0, 8*gi)}, "[true false false] false"},
		"what it wants is idle":       {[]Tenant{tenant(capacity, 5*gi, 0, 0), tenant(capacity, gi, 0, 8*gi)}, "[false false] false"},
		"no cache would be enough":    {[]Tenant{cached, small, tenant(capacity, gi, 0, 14*gi)}, "[false false false] false"},
		"the borrower itself is next": {[]Tenant{tenant(capacity, 12*gi, 0, 3*gi), small}, "[false false] false"},
	} {
		if got := fmt.Sprint(Wanted(Card{Capacity: capacity}, c.tenants)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestVictimIsOfLowestPriorityAndThenFurthestOver(t *testing.T) {
	over := func(by share.Bytes, priority int) Tenant {
		return Tenant{Guarantee: 4 * gi, Limit: capacity, Allocated: 4*gi + by, Priority: priority}
	}
	for want, tenants := range map[int][]Tenant{
		-1: {over(0, -1), over(-gi, 0), {Guarantee: gi, Limit: gi, Allocated: 2 * gi}},
		1:  {over(gi, 0), over(2*gi, 0), over(0, -1)},
		2:  {over(5*gi, 1), over(3*gi, 0), over(gi, -1)},
	} {
		if got := Victim(tenants); got != want {
			t.Errorf("got %d, want %d", got, want)
		}
	}
}

// The libraries allocate and free between any two of the watchdog's writes, and the watchdog may die after any.
func TestLeasesNeverPromiseMoreThanTheCardHas(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := func(most share.Bytes) share.Bytes { return share.Bytes(random.Int64N(int64(most) + 1)) }
		var tenants []Tenant
		for left := capacity; left > gi; {
			g := max(size(left/2), gi/2)
			tenants, left = append(tenants, Tenant{Guarantee: g, Limit: g, Lease: g, Waits: random.IntN(5) > 0}), left-g
			if last := &tenants[len(tenants)-1]; last.Waits && random.IntN(2) == 0 {
				last.Limit += size(capacity - g)
			}
		}
		card := Card{Capacity: capacity}
		libraries := func() (daemonDies bool) {
			x := &tenants[random.IntN(len(tenants))]
			x.Claim, x.Want = 0, 0
			switch next := size(x.Limit); {
			case next <= max(x.Lease, x.Allocated):
				x.Allocated = next
			case next <= x.Guarantee:
				x.Claim = next - x.Allocated
			default:
				x.Want = next - x.Allocated
			}
			allocated := card.Returning
			for _, x := range tenants {
				allocated += x.Allocated
			}
			if allocated > capacity {
				t.Fatalf("seed %d: the card is out of memory: %+v", seed, tenants)
			}
			return random.IntN(100) == 0
		}
		write := func(leases []share.Bytes, lower bool) bool {
			for i := range tenants {
				if tenants[i].Waits && (!lower || leases[i] < tenants[i].Lease) {
					tenants[i].Lease = leases[i]
				}
				if libraries() {
					return false
				}
			}
			return true
		}
		for range 300 {
			card.Returning *= share.Bytes(random.IntN(2))
			targets, short, _ := Leases(card, tenants)
			if !write(targets, true) {
				continue
			}
			write(Raise(card, slices.Clone(tenants), targets), false)
			if i := Victim(tenants); short > 0 && i >= 0 {
				card.Returning, tenants[i].Allocated, tenants[i].Lease = card.Returning+tenants[i].Allocated, 0, 1
			}
		}
	}
}
