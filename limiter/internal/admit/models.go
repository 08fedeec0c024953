package admit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// findAll gives the indexes of the cards that one item of a request's devices names.
func findAll(cards []Card, name string) (indexes []int, err error) {
	if !devices.IsModel(name) {
		card, err := Find(cards, name)
		return []int{card.Index}, err
	}
	for _, c := range cards {
		if devices.IsOf(name, c.Model) {
			indexes = append(indexes, c.Index)
		}
	}
	if indexes == nil {
		return nil, invalid("this node has no GPU %.64q; it has %s. Write a part of one of those names, or an index", name, listModels(cards))
	}
	return indexes, nil
}

func byModel(cards []Card) map[string][]Card {
	groups := map[string][]Card{}
	for _, c := range cards {
		groups[c.Model] = append(groups[c.Model], c)
	}
	return groups
}

func listModels(cards []Card) string {
	var list []string
	groups := byModel(cards)
	for _, model := range slices.Sorted(maps.Keys(groups)) {
		list = append(list, fmt.Sprint(len(groups[model]), " x ", cmp.Or(devices.Short(model), "unknown")))
	}
	return strings.Join(list, ", ")
}

// wantsOneModel is false for a request that takes every card it may have, or that names just as many as it asks for.
func wantsOneModel(ask client.Ask, count int) bool {
	namesAll := func(list []string) bool { return len(list) == count && !slices.ContainsFunc(list, devices.IsModel) }
	given := ask.Owner.Kind != share.KindExec && len(ask.Minors) == count
	return count > 1 && ask.Request.GPUs > 0 && !namesAll(ask.Request.Devices) && !namesAll(ask.Visible) && !given
}

func (c *Card) distanceTo(other *Card) int {
	if other.Index < len(c.Distances) {
		return c.Distances[other.Index]
	}
	return 0
}

// closest gives count cards of one model, or nil: those that do the least harm, and then the best connected.
// The cards come in order of preference, which breaks ties. It starts from each in turn, and adds the nearest.
func closest(cards []Card, count int, harm func(*Card) share.Bytes) (best []Card) {
	// A collective runs at the speed of its slowest link, so the worst distance counts before their sum.
	type cost struct {
		harm       share.Bytes
		worst, sum int
	}
	compare := func(a, b cost) int { return cmp.Or(cmp.Compare(a.harm, b.harm), a.worst-b.worst, a.sum-b.sum) }
	var least cost
	for _, first := range cards {
		set, total := []Card{first}, cost{harm: harm(&first)}
		with := func(c Card) cost {
			next := total
			next.harm += harm(&c)
			for i := range set {
				distance := c.distanceTo(&set[i])
				next.worst, next.sum = max(next.worst, distance), next.sum+distance
			}
			return next
		}
		rest := slices.DeleteFunc(slices.Clone(cards), func(c Card) bool { return c.Model != first.Model || c.Index == first.Index })
		for len(set) < count && len(rest) > 0 {
			nearest := slices.MinFunc(rest, func(a, b Card) int { return compare(with(a), with(b)) })
			total = with(nearest)
			set, rest = append(set, nearest), slices.DeleteFunc(rest, func(c Card) bool { return c.Index == nearest.Index })
		}
		if len(set) == count && (best == nil || compare(total, least) < 0) {
			best, least = set, total
		}
	}
	return best
}
