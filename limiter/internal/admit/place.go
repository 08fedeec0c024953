package admit

import (
	"cmp"
	"math"
	"slices"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Part gives what a request comes to on a card.
func Part(c Card, r share.Request) share.GPU {
	if r.Memory.Auto {
		return share.GPU{UUID: c.UUID, Compute: r.Compute}
	}
	return withLimit(share.GPU{UUID: c.UUID, Cap: r.Memory.Of(c.Usable), Compute: r.Compute}, c, r.MemoryLimit)
}

// ceiling gives the most that an auto share may book of a card, or 0 if that is all of it.
func ceiling(c Card, r share.Request, policy Policy) share.Bytes {
	if most := min(policy.Most(c), cmp.Or(r.MemoryLimit.Of(c.Usable), c.Usable)); most < c.Usable {
		return most
	}
	return 0
}

// withLimit lets a share borrow up to a limit or the whole card, whichever is less, if that is more than its cap.
func withLimit(g share.GPU, c Card, limit share.Memory) share.GPU {
	if g.Limit = min(limit.Of(c.Usable), c.Usable); g.Limit <= g.Cap {
		g.Limit = 0
	}
	return g
}

// Place gives the cards for a request and the cap on each, in NVML's order: all
// that it asks for, or an error. The request must name its memory, unless it is
// exact. A partition that has no UUID is yet to be made.
func Place(ask client.Ask, cards []Card, policy Policy) ([]share.GPU, error) {
	policy = policy.forAsk(ask)
	if len(ask.Exact) > 0 {
		return exact(ask, cards, policy)
	}
	candidates, count, err := narrow(ask, cards)
	if err != nil {
		return nil, err
	}
	if err := policy.checkCount(ask.Owner, count); err != nil {
		return nil, err
	}
	if obstacle := notForPartition(ask, count); obstacle != "" && ask.Request.Isolation == share.IsolationMIG {
		return nil, invalid("%v asks for isolation=mig, but a partition cannot serve %s; leave one of the two out", ask.Owner, obstacle)
	}
	if gpus := Choose(ask, count, candidates, policy); gpus != nil {
		return gpus, nil
	}
	return nil, refusal(ask, count, candidates, policy)
}

// Choose gives count of the candidates, or nil.
func Choose(ask client.Ask, count int, candidates []Card, policy Policy) []share.GPU {
	policy = policy.forAsk(ask)
	if notForPartition(ask, count) == "" {
		if g, ok := partition(ask.Request, candidates, policy); ok {
			return []share.GPU{g}
		}
	}
	fitting := slices.DeleteFunc(slices.Clone(candidates), func(c Card) bool { return !policy.Fits(c, Part(c, ask.Request)) })
	// A program with no wrapper has every card that CUDA shows it, and can book nothing on one that is cordoned.
	if ask.Owner.Kind != share.KindProcess || !slices.ContainsFunc(fitting, func(c Card) bool { return !c.Cordoned }) {
		fitting = slices.DeleteFunc(fitting, func(c Card) bool { return c.Cordoned })
	}
	if len(fitting) < count || ask.Request.Isolation == share.IsolationMIG {
		return nil
	}
	// What a borrower would have to give back, and may be killed for, counts first.
	harm := func(c *Card) share.Bytes { return max(Part(*c, ask.Request).Cap+c.Borrowed-c.Free(), 0) }
	slices.SortStableFunc(fitting, func(a, b Card) int {
		if policy.packs(ask) {
			return cmp.Or(cmp.Compare(harm(&a), harm(&b)), cmp.Compare(a.Free(), b.Free()))
		}
		return cmp.Or(cmp.Compare(harm(&a), harm(&b)), cmp.Compare(b.idleness(), a.idleness()), cmp.Compare(a.Usable, b.Usable), cmp.Compare(b.Free(), a.Free()))
	})
	chosen := fitting[:count]
	if wantsOneModel(ask, count) {
		if chosen = closest(fitting, count, harm); chosen == nil {
			return nil
		}
	}
	slices.SortFunc(chosen, func(a, b Card) int { return cmp.Compare(a.Index, b.Index) })
	gpus := make([]share.GPU, count)
	for i, c := range chosen {
		gpus[i] = Part(c, ask.Request)
	}
	return gpus
}

// idleness ranks cards for spreading: the tenths of its memory that are free. One that is always busy counts a quarter of those.
func (c *Card) idleness() float64 {
	return math.Round(10 * float64(c.Free()) / float64(c.Usable) * (1 - 0.75*float64(c.Load)/100))
}

// narrow gives the cards that the owner allows, and how many it wants.
func narrow(ask client.Ask, cards []Card) ([]Card, int, error) {
	candidates := slices.Clone(cards)
	for _, list := range [][]string{ask.Request.Devices, ask.Visible} {
		if !devices.Explicit(list) {
			continue
		}
		var named []int
		for _, name := range list {
			indexes, err := findAll(cards, name)
			if err != nil {
				return nil, 0, err
			}
			named = append(named, indexes...)
		}
		candidates = slices.DeleteFunc(candidates, func(c Card) bool { return !slices.Contains(named, c.Index) })
	}
	if len(ask.Minors) > 0 {
		candidates = slices.DeleteFunc(candidates, func(c Card) bool { return !slices.Contains(ask.Minors, c.Minor) })
	}
	if len(candidates) == 0 {
		return nil, 0, invalid("no GPU is both in the devices of %v and among those that its engine or environment names; name them in one place", ask.Owner)
	}
	count := max(ask.Request.GPUs, 1)
	if ask.Request.GPUs == 0 && namesCards(ask, len(cards)) {
		count = len(candidates)
	} else if ask.Request.GPUs == 0 && takesAll(ask) {
		candidates = preferring(candidates, func(c Card) bool { return c.MIG == nil && c.Usable > 0 })
		candidates = preferring(candidates, func(c Card) bool { return c.Problem == "" })
		count = min(len(candidates), share.MaxGPUs)
	}
	if most := min(len(candidates), share.MaxGPUs); count > most {
		return nil, 0, invalid("%v asks for %d GPUs, but has %d to choose from; ask for fewer, or allow more devices", ask.Owner, count, most)
	}
	if wantsOneModel(ask, count) {
		groups := byModel(candidates)
		alike := slices.DeleteFunc(slices.Clone(candidates), func(c Card) bool { return len(groups[c.Model]) < count })
		// A card that could not be examined may be of any model.
		if len(alike) == 0 && len(groups[""]) == 0 {
			return nil, 0, invalid("%v asks for %d GPUs, which must be of one model, and may choose from %s; ask for fewer, or mix models by naming exactly %[2]d indexes in devices",
				ask.Owner, count, listModels(candidates))
		} else if len(alike) > 0 {
			candidates = alike
		}
	}
	return candidates, count, nil
}

// takesAll reports whether a request with no count has all the cards that it could use, as a bare program does.
func takesAll(ask client.Ask) bool {
	return ask.Request.Memory.Auto || ask.Request.Isolation == share.IsolationNone && ask.HasGPUs
}

// preferring keeps the cards that are good, unless none is.
func preferring(cards []Card, good func(Card) bool) []Card {
	if !slices.ContainsFunc(cards, good) {
		return cards
	}
	return slices.DeleteFunc(cards, func(c Card) bool { return !good(c) })
}

// canBeAuto is false if a request must have a card of which no share can book a part.
func canBeAuto(ask client.Ask, cards []Card) bool {
	candidates, count, err := narrow(ask, cards)
	return err != nil || len(slices.DeleteFunc(candidates, func(c Card) bool { return c.MIG != nil || c.Usable == 0 })) >= count
}

// namesCards reports whether the engine or the environment has chosen the owner's cards.
// The device nodes of all the cards are no choice: that is how `--gpus all` arrives.
// Nor are those that an exec may open.
func namesCards(ask client.Ask, cards int) bool {
	return devices.Explicit(ask.Visible) || ask.Owner.Kind != share.KindExec && len(ask.Minors) > 0 && len(ask.Minors) < cards
}

// Numbers gives a share's cards as a process that may open only minors counts them, both in NVML
// and in CUDA's PCI_BUS_ID order. It gives nil where the two may not agree.
func Numbers(s *share.Share, minors []int, cards []Card) (numbers []int) {
	seen := slices.DeleteFunc(slices.Clone(cards), func(c Card) bool { return c.UUID != "" && !slices.Contains(minors, c.Minor) })
	for i, c := range seen {
		// CUDA passes over a card that has failed, or is in MIG mode with no partition.
		if c.MIG != nil || c.Problem != "" && !c.Cordoned || i > 0 && c.Bus <= seen[i-1].Bus {
			return nil
		}
		if s.Index(c.UUID) >= 0 {
			if numbers = append(numbers, i); len(numbers) == len(s.GPUs) {
				return numbers
			}
		}
	}
	return nil
}

// Find gives the card that has an index, a UUID, or a unique prefix of one.
func Find(cards []Card, name string) (Card, error) {
	matches := slices.DeleteFunc(slices.Clone(cards), func(c Card) bool {
		return !devices.Matches(name, c.Index, c.UUID)
	})
	switch len(matches) {
	case 0:
		return Card{}, invalid("this node has no GPU %.64q; `nvidia-smi -L` lists its %d", name, len(cards))
	case 1:
		return matches[0], nil
	default:
		return Card{}, invalid("%d GPUs have a UUID that starts with %.64q; write more of it", len(matches), name)
	}
}
