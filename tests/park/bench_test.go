package park

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// BenchmarkWake times a parked tenant's call, less the time that the driver takes to copy.
func BenchmarkWake(b *testing.B) {
	const copying = 100 * time.Millisecond
	r, random := newRig(b, "t4"), rand.New(rand.NewPCG(1, 0))
	r.Sim.Tune(func(k *simgpu.Knobs) { k.SetRealCosts(); k.SetContextCost(256 * MiB); k.RestorePerGiB = copying })
	r.start("memory=4Gi", GiB)
	p := r.start("name=p memory=4Gi park-after=1h", 768*MiB)
	for b.Loop() {
		added := make([]float64, 100)
		for i := range added {
			r.run("park", "p")
			time.Sleep(time.Duration(random.IntN(250_000)) * time.Microsecond)
			began := time.Now()
			p.Must("call cuCtxGetCurrent")
			added[i] = (time.Since(began) - copying).Seconds() * 1000
		}
		slices.Sort(added)
		b.ReportMetric(added[50], "p50-ms")
		b.ReportMetric(added[98], "p99-ms")
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkCalls gives the CPU time of a launch, a free with an allocation, and the library's start, without park-after and with it.
func BenchmarkCalls(b *testing.B) {
	r := newRig(b, "h100", func(c *simgpu.Config) { c.Instant = true })
	for b.Loop() {
		least := map[string]float64{}
		for range 7 {
			for _, args := range []string{"launch", "pair 2097152 1000 newest", "start"} {
				for way, keys := range map[string]string{"plain": "memory=8Gi", "parking": "memory=8Gi park-after=5m"} {
					var ns float64
					_, err := fmt.Sscan(lab.Output(b, r.Exec(lab.Keys(keys), strings.Fields(lab.Built(b, "test/cost")+" "+args)...)), &ns)
					name := strings.Fields(args)[0] + "-" + way
					if lab.Check(b, err); least[name] == 0 || ns < least[name] {
						least[name] = ns
					}
				}
			}
		}
		for name, ns := range least {
			b.ReportMetric(ns, name+"-ns")
		}
	}
	b.ReportMetric(0, "ns/op")
}
