package pace

import "cmp"

// leastShare is the part of a full card that the tenants with no guarantee have between them.
const leastShare = 0.01

// priority orders tenants.
type priority int

const (
	low priority = iota
	normal
	high
	priorities
)

// cardSet has a bit for the index of each card. The driver serves 32 at most.
type cardSet uint64

// terms are what a tenant was granted.
type terms struct {
	cards cardSet
	// These are fractions of a card's time. Zero means none.
	guarantee, ceiling float64
	priority           priority
	// lowest and highest are among the tenants of its cards.
	lowest, highest priority
}

// compare sets lowest and highest, from the cards on which each priority is present.
func (t *terms) compare(present [priorities]cardSet) {
	t.lowest, t.highest = t.priority, t.priority
	for p, cards := range present {
		if cards&t.cards != 0 {
			t.lowest, t.highest = min(t.lowest, priority(p)), max(t.highest, priority(p))
		}
	}
}

func (t *terms) outranks() bool  { return t.priority > t.lowest }
func (t *terms) outranked() bool { return t.priority < t.highest }

// equalShare gives the part of a card that each of some peers has at least, if all are busy, and how
// many of them have no guarantee. It is the level at which the card is full, if each gets that much, but at
// least its guarantee and at most its ceiling. Where all have guarantees it is 0, and those decide alone.
func equalShare(peers []*contender) (level float64, unguaranteed int) {
	for _, c := range peers {
		if c.guarantee == 0 {
			unguaranteed++
		}
	}
	if unguaranteed == 0 {
		return 0, 0
	}
	for step := 0.5; step > 1e-5; step /= 2 {
		total := 0.0
		for _, c := range peers {
			total += min(max(c.guarantee, level+step), cmp.Or(c.ceiling, 1))
		}
		if total <= 1 {
			level += step
		}
	}
	return max(level, leastShare/float64(unguaranteed)), unguaranteed
}
