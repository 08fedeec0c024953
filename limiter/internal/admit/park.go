package admit

import (
	"cmp"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Idle is a tenant that may be parked.
type Idle struct {
	ID   share.ID
	GPUs []share.GPU
	// Image is the host memory that it would take.
	Image share.Bytes
}

// A Need is a tenant that is to wake, or a request. It gives what it takes of some cards, and
// whether that fits. One that does not fit keeps the later ones from whatever it gives.
type Need func([]Card) (gpus []share.GPU, fits bool)

// ToWake gives the need of a parked tenant, which must come back to the cards that it left.
func ToWake(gpus []share.GPU) Need {
	return func(cards []Card) ([]share.GPU, bool) {
		return gpus, !slices.ContainsFunc(gpus, func(g share.GPU) bool {
			i := slices.IndexFunc(cards, func(c Card) bool { return c.UUID == g.UUID })
			return i < 0 || cards[i].MIG != nil || g.Cap > cards[i].Free() || !cards[i].Guarantees(g.Compute)
		})
	}
}

// ToStart gives the need of a request, whose user has total already.
func ToStart(ask client.Ask, total Total, policy Policy) Need {
	return func(cards []Card) ([]share.GPU, bool) {
		gpus, err := PlaceNow(ask, cards, total, policy)
		return gpus, err == nil
	}
}

// MakeRoom goes down a line of needs, which has every tenant that is to wake at its head. It gives
// the tenants to park, and which needs then fit. idle has the longest idle first. Nobody is parked
// for a need that would not fit anyway, or that fits without that.
func MakeRoom(cards []Card, needs []Need, idle []Idle, hostRoom share.Bytes) (park []Idle, fits []bool) {
	cards, idle, fits = slices.Clone(cards), slices.Clone(idle), make([]bool, len(needs))
	for i := range cards {
		cards[i].Waking, cards[i].WakingCompute = 0, 0
	}
	for i, need := range needs {
		for _, t := range fewest(cards, need, idle, hostRoom) {
			cards, park, hostRoom = Without(cards, t), append(park, t), hostRoom-t.Image
			idle = slices.DeleteFunc(idle, func(other Idle) bool { return other.ID == t.ID })
		}
		var gpus []share.GPU
		gpus, fits[i] = need(cards)
		onEach(cards, gpus, (*Card).book)
	}
	return park, fits
}

// fewest gives idle tenants whose leaving meets a need, none of which could stay.
func fewest(cards []Card, need Need, idle []Idle, hostRoom share.Bytes) []Idle {
	met := func(gone []Idle) bool { _, fits := need(Without(cards, gone...)); return fits }
	if len(idle) == 0 || met(nil) {
		return nil
	}
	idle = slices.DeleteFunc(slices.Clone(idle), func(t Idle) bool { return t.Image > hostRoom })
	for met(idle) {
		count := 1
		for !met(idle[:count]) {
			count++
		}
		chosen, images := slices.Clone(idle[:count]), share.Bytes(0)
		for i, t := range slices.Backward(idle[:count]) {
			if rest := slices.Delete(slices.Clone(chosen), i, i+1); met(rest) {
				chosen = rest
			} else {
				images += t.Image
			}
		}
		if images <= hostRoom {
			return chosen
		}
		largest := slices.MaxFunc(chosen, func(a, b Idle) int { return cmp.Compare(a.Image, b.Image) })
		idle = slices.DeleteFunc(idle, func(t Idle) bool { return t.ID == largest.ID })
	}
	return nil
}

// Without gives the cards as they will be once some tenants are parked.
func Without(cards []Card, gone ...Idle) []Card {
	cards = slices.Clone(cards)
	for _, t := range gone {
		onEach(cards, t.GPUs, func(c *Card, g share.GPU) { c.Booked, c.Compute = c.Booked-g.Cap, c.Compute-g.Compute })
	}
	return cards
}

func onEach(cards []Card, gpus []share.GPU, change func(*Card, share.GPU)) {
	for _, g := range gpus {
		if i := slices.IndexFunc(cards, func(c Card) bool { return c.UUID == g.UUID }); i >= 0 {
			change(&cards[i], g)
		}
	}
}
