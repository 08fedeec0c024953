package admit

import (
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// notForPartition says why no partition can serve a request, or "" if one can.
func notForPartition(ask client.Ask, count int) string {
	switch {
	case ask.Request.Isolation == share.IsolationSoft:
		return "isolation=soft"
	case ask.Request.Isolation == share.IsolationNone:
		return "isolation=none"
	case ask.Request.Memory.Auto:
		return "memory=auto"
	case ask.Request.ComputeLimit != 0:
		return "compute-limit"
	case ask.Request.MemoryLimit != share.Memory{}:
		return "memory-limit"
	case count > 1:
		return "more than one GPU"
	case ask.NoLibrary:
		return "a container that already has its devices"
	}
	return ""
}

// partition gives the smallest partition that covers a request, where it leaves the most room.
func partition(r share.Request, candidates []Card, policy Policy) (best share.GPU, ok bool) {
	var chosen mig.Option
	for _, c := range candidates {
		if c.MIG == nil || c.Problem != "" || r.Memory.Of(c.Usable) > policy.Most(c) {
			continue
		}
		for _, option := range c.Partitions {
			if c.MIG.Covers(option.Profile, r.Memory, r.Compute) && (!ok || mig.Compare(option, chosen) < 0) {
				chosen, best, ok = option, partitionPart(c, option), true
			}
		}
	}
	return best, ok
}

func partitionPart(c Card, option mig.Option) share.GPU {
	return share.GPU{UUID: c.UUID, Cap: option.Profile.Memory, Compute: option.Profile.Compute, Partition: option.Partition()}
}

// exactPartition gives the partition that a scheduler chose.
func exactPartition(owner share.Owner, g share.GPU, c Card) (share.GPU, error) {
	i := slices.IndexFunc(c.Partitions, func(o mig.Option) bool { return o.Profile.Name == g.Partition.Profile && o.Start == g.Partition.Start })
	if i < 0 || c.Problem != "" {
		return g, &client.Error{Code: client.CodeNoRoom, Message: fmt.Sprintf(
			"%v was given a %.32q partition at slice %d, which cannot be had: %s. See `gpu-shared mig list`.",
			owner, g.Partition.Profile, g.Partition.Start, partitionOffer(c),
		)}
	}
	return partitionPart(c, c.Partitions[i]), nil
}

// partitionOffer says what partition a card could give.
func partitionOffer(c Card) string {
	largest, ok := mig.Largest(c.Partitions)
	switch {
	case c.Problem != "":
		return noShares(c)
	case c.MIG == nil:
		return c.Label + " is not in MIG mode"
	case !ok:
		return c.Label + " has room for no more partitions"
	default:
		p := largest.Profile
		return fmt.Sprintf("%s has room for a %s partition at most (%v, %v of its compute)", c.Label, p.Name, p.Memory, p.Compute)
	}
}
