package frameworks

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// BenchmarkOwnersWaitForACache times an owner's allocation while a borrower has 8Gi of it in its cache.
func BenchmarkOwnersWaitForACache(b *testing.B) {
	for _, allocator := range []string{native, expandable, async} {
		for _, state := range []string{"idle", "busy"} {
			b.Run(allocator+"/"+state, func(b *testing.B) {
				r, random := newRig(b, "t4"), rand.New(rand.NewPCG(1, 0))
				r.Sim.Tune((*simgpu.Knobs).SetRealCosts)
				owner, n := r.owner("memory=12Gi"), r.notebook(borrower, allocator)
				if state == "busy" {
					n.Must("in_background(lambda: small_operations(100))")
				}
				for b.Loop() {
					waits := make([]float64, 200)
					for i := range waits {
						n.Must("peak(8)")
						time.Sleep(time.Duration(random.IntN(50_000)) * time.Microsecond)
						began := time.Now()
						held := owner.Alloc(11 * GiB)
						waits[i] = time.Since(began).Seconds() * 1000
						owner.Free(held)
					}
					slices.Sort(waits)
					b.ReportMetric(waits[100], "p50-ms")
					b.ReportMetric(waits[197], "p99-ms")
				}
				b.ReportMetric(0, "ns/op")
				r.checkNoHarm()
			})
		}
	}
}

// BenchmarkSmallOperations gives the least time of a loop that Python limits, in a share over bare.
// Two processes differ a little for life, so several of each kind take turns.
func BenchmarkSmallOperations(b *testing.B) {
	const processes, turns, operations = 12, 200, 500
	r := newRig(b, "h100", func(c *simgpu.Config) { c.Instant = true })
	kinds := []string{"", "memory=2Gi", "memory=2Gi park-after=1h"}
	var notebooks []notebook
	for range processes {
		bare := r.python(native, "notebook.py")
		notebooks = append(notebooks, r.start(r.Command(bare[0], bare[1:]...)), r.notebook(kinds[1], native), r.notebook(kinds[2], native))
	}
	for b.Loop() {
		least := slices.Repeat([]float64{math.Inf(1)}, len(kinds))
		for range turns {
			for i, n := range notebooks {
				took := n.figures(fmt.Sprintf("small_operations(%d)", operations/2))[0]
				least[i%len(kinds)] = min(least[i%len(kinds)], float64(took)/operations)
			}
		}
		b.ReportMetric(least[0], "bare-ns")
		b.ReportMetric(least[1]/least[0], "share/bare")
		b.ReportMetric(least[2]/least[0], "park-after/bare")
	}
	b.ReportMetric(0, "ns/op")
}
