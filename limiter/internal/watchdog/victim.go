package watchdog

import (
	"cmp"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// suspect is a live process of a share that may be past its cap.
type suspect struct {
	pid    int
	memory share.Bytes
	// unseen is the part of memory that the library knows nothing of. It rests on
	// the tenant's word, so it only chooses among the tenant's own processes.
	unseen share.Bytes
}

func total(suspects []suspect) (sum share.Bytes) {
	for _, s := range suspects {
		sum += s.memory
	}
	return sum
}

// victims gives the fewest processes whose end brings the rest within the cap.
// Where it has a choice, it takes those that went furthest around the library.
func victims(limit share.Bytes, suspects []suspect) []suspect {
	left := slices.SortedFunc(slices.Values(suspects), func(a, b suspect) int {
		return cmp.Or(cmp.Compare(b.memory, a.memory), cmp.Compare(b.pid, a.pid))
	})
	excess := total(left) - limit
	needed := 0
	for freed := share.Bytes(0); freed < excess; needed++ {
		freed += left[needed].memory
	}
	var chosen []suspect
	for ; needed > 0; needed-- {
		// Any will do that covers the excess together with the largest of the rest.
		best, largest := 0, total(left[:needed-1])
		for i, s := range left {
			if (i < needed || largest+s.memory >= excess) && s.unseen > left[best].unseen {
				best = i
			}
		}
		chosen = append(chosen, left[best])
		excess -= left[best].memory
		left = slices.Delete(left, best, best+1)
	}
	return chosen
}
