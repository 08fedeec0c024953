package admit

import (
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// exact gives what a scheduler chose, if it fits.
func exact(ask client.Ask, cards []Card, policy Policy) ([]share.GPU, error) {
	owner, parts := ask.Owner, slices.Clone(ask.Exact)
	if len(parts) > share.MaxGPUs {
		return nil, invalid("%v asks for %d GPUs; the most is %d", owner, len(parts), share.MaxGPUs)
	}
	for i, g := range parts {
		j := slices.IndexFunc(cards, func(c Card) bool { return c.UUID == g.UUID })
		if j < 0 || slices.ContainsFunc(parts[:i], func(other share.GPU) bool { return other.UUID == g.UUID }) {
			return nil, invalid("%v names GPU %.64q twice, or this node lacks it; name each card once, by its whole UUID", owner, g.UUID)
		}
		if g.Partition != (share.Partition{}) {
			if obstacle := notForPartition(ask, len(parts)); obstacle != "" {
				return nil, invalid("%v asks for a partition, which cannot serve %s; leave one of the two out", owner, obstacle)
			}
			g, err := exactPartition(owner, g, cards[j])
			return []share.GPU{g}, err
		}
		if ask.Request.Memory.Auto && (!cards[j].Cordoned || owner.Kind == share.KindProcess) {
			parts[i].Ceiling = ceiling(cards[j], ask.Request, policy)
			continue // it books no memory yet
		}
		if g.Cap < share.MiB && !ask.Request.Memory.Auto || g.Compute < 0 {
			return nil, invalid("%v needs a cap of 1Mi or more on each GPU, and no compute below 0", owner)
		}
		if parts[i] = withLimit(g, cards[j], ask.Request.MemoryLimit); cards[j].Cordoned || !policy.Fits(cards[j], g) {
			return nil, &client.Error{Code: client.CodeNoRoom, Message: fmt.Sprintf(
				"%v was given %v on a card where it does not fit: %s. See who holds it with `gpu-shared status`.",
				owner, g.Cap, shortfall(cards[j], g, policy),
			)}
		}
	}
	return parts, nil
}
