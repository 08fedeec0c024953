package watchdog

import (
	"math/bits"
	"math/rand/v2"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestTheOffenderGoesBeforeALargerProcessThatKeptTheRules(t *testing.T) {
	got := victims(4000, []suspect{{pid: 1, memory: 3000, unseen: 200}, {pid: 2, memory: 1500, unseen: 1500}, {pid: 3, memory: 100, unseen: 100}})
	if len(got) != 1 || got[0].pid != 2 {
		t.Errorf("the victims are %+v, want pid 2 alone", got)
	}
}

func TestVictimsAreTheFewestThatBringTheShareBack(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 5000 {
		all := make([]suspect, random.IntN(8))
		for i := range all {
			all[i] = suspect{pid: i, memory: share.Bytes(random.IntN(10)), unseen: share.Bytes(random.IntN(10))}
		}
		limit := share.Bytes(random.IntN(40))
		fewest := len(all)
		for dead := range uint(1) << len(all) {
			var left share.Bytes
			for i, s := range all {
				if dead&(1<<i) == 0 {
					left += s.memory
				}
			}
			if left <= limit {
				fewest = min(fewest, bits.OnesCount(dead))
			}
		}
		if got := victims(limit, all); len(got) != fewest || total(all)-total(got) > limit {
			t.Fatalf("under %d, the victims of %+v are %+v; %d would do", limit, all, got, fewest)
		}
	}
}

func TestOneTenantCannotSetTheCardsContextCost(t *testing.T) {
	var costs contextCosts
	for _, vote := range []share.Bytes{300, 1, 310, 999} {
		costs.vote(vote)
	}
	if costs.typical != 310 {
		t.Errorf("a context is taken to cost %d", costs.typical)
	}
}
