package pace

import "cmp"

// leastShare is the part of a full card that the tenants with no guarantee have between them.
const leastShare = 0.01

// class describes the contenders of one priority. Those that were active lately divide its time.
type class struct {
	// takesTurns is set if any has a guarantee or a ceiling, whose time is measured best while it has
	// the card to itself. If none has, the card's own turns are fair enough.
	takesTurns bool
	// active counts those that were active lately, and unguaranteed those of them with no guarantee.
	active, unguaranteed int
	// level is the equal share, which those get whose guarantee is less.
	level float64
}

// classes describes a card's contenders by priority.
type classes struct {
	each [high - low + 1]class
	// lowest and highest are the priorities at the two ends.
	lowest, highest priority
}

func classify(contenders []contender) *classes {
	all := &classes{lowest: high, highest: low}
	for i := range contenders {
		c := &contenders[i]
		class := all.of(c.priority)
		all.lowest, all.highest = min(all.lowest, c.priority), max(all.highest, c.priority)
		class.takesTurns = class.takesTurns || c.guarantee > 0 || c.ceiling > 0
		if c.idleFor < lately {
			class.active++
			if c.guarantee == 0 {
				class.unguaranteed++
			}
		}
	}
	for p := low; p <= high; p++ {
		// Where every tenant has a guarantee the level stays 0, and the split is in proportion to them.
		if class := all.of(p); class.unguaranteed > 0 {
			class.level = max(level(contenders, p), leastShare/float64(class.unguaranteed))
		}
	}
	return all
}

func (all *classes) of(p priority) *class {
	return &all.each[p-low]
}

// weight gives a tenant's part of the time that its priority gets, if all are busy.
func (all *classes) weight(c *contender) float64 {
	return cmp.Or(max(c.guarantee, all.of(c.priority).level), leastShare)
}

// level finds the equal share at which the card is full, if each active tenant of a
// priority gets that much, but at least its guarantee and at most its ceiling.
func level(contenders []contender, p priority) (level float64) {
	for step := 0.5; step > 1e-5; step /= 2 {
		total := 0.0
		for i := range contenders {
			if c := &contenders[i]; c.priority == p && c.idleFor < lately {
				total += min(max(c.guarantee, level+step), cmp.Or(c.ceiling, 1))
			}
		}
		if total <= 1 {
			level += step
		}
	}
	return level
}
