package borrow

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

var (
	seed  = flag.Uint64("seed", 1, "of the random tests")
	steps = flag.Int("steps", 60, "how many allocations each of the owners' processes makes at least")
)

// Two containers of two processes each stay within 5Gi on both of two cards. Four others borrow all that they
// can and start again when they are killed. All act at once, and the daemon is killed at random.
func TestOwnersNeverRunOutOrDieWhateverBorrowersAndTheDaemonDo(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	runc := node.Runc()
	join := func(name string) *probe.Probe { return probe.Start(t, runc.Exec(name, lab.ProbePath)) }
	var owners, others sync.WaitGroup
	var done atomic.Bool
	var loans, deaths atomic.Int32
	act := func(p *probe.Probe, random *rand.Rand, most uint64) error {
		if _, err := p.Do("context %d", random.IntN(2)); err != nil {
			return err
		}
		address, err := p.Do("%s %d", []string{"alloc", "alloc", "managed"}[random.IntN(3)], 1+random.Uint64N(most))
		if time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond); err == nil {
			_, err = p.Do("free %s", address[0])
		}
		return err
	}
	var names []string
	for i := range 6 {
		keys := "gpus=2 memory=5Gi"
		if names = append(names, fmt.Sprint("owner", i)); i >= 2 {
			keys, names[i] = "gpus=2 memory=1Gi memory-limit=100%", fmt.Sprint("borrower", i)
		}
		probe.Start(t, runc.Run(lab.Container{Name: names[i], Request: lab.Keys(keys + " name=" + names[i])}))
	}
	for i, name := range slices.Concat(names[:2], names) {
		random, p := rand.New(rand.NewPCG(*seed, uint64(i))), join(name)
		if strings.HasPrefix(name, "owner") {
			owners.Go(func() {
				// Whether an owner meets a borrower depends on timing, so they go on until one has.
				for step := 0; step < *steps || deaths.Load() == 0 && step < 8**steps; step++ {
					if err := act(p, random, 1900*MiB); err != nil {
						t.Errorf("%s: %v", name, err)
						return
					}
				}
			})
			continue
		}
		others.Go(func() {
			for !done.Load() {
				if err := act(p, random, 14*GiB); err == nil {
					loans.Add(1)
				} else if !errors.As(err, new(probe.Code)) {
					deaths.Add(1)
					p = join(name)
				}
			}
		})
	}
	go func() { owners.Wait(); done.Store(true) }()
	for random := rand.New(rand.NewPCG(*seed, 99)); !done.Load(); {
		time.Sleep(time.Duration(500+random.IntN(3000)) * time.Millisecond)
		node.KillDaemon()
		node.StartDaemon()
	}
	others.Wait()
	kills := node.Events(client.EventKill)
	for _, e := range kills {
		if !strings.HasPrefix(e.Owner.Name, "borrower") || e.Use <= GiB {
			t.Errorf("%s", e.Message)
		}
	}
	if t.Logf("%d loans, %d kills", loans.Load(), len(kills)); loans.Load() == 0 || len(kills) == 0 {
		t.Errorf("nothing was at stake")
	}
}

// BenchmarkOwnersWait times an allocation that needs a borrower killed, less the time that the driver takes to free its memory.
func BenchmarkOwnersWait(b *testing.B) {
	const returnDelay = 100 * time.Millisecond
	node := lab.StartNode(b, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.SetRealCosts(); k.ReturnDelay = returnDelay })
	owner, random := start(b, node, "memory=12Gi"), rand.New(rand.NewPCG(*seed, 0))
	for b.Loop() {
		waits := make([]float64, 100)
		for i := range waits {
			start(b, node, "memory=1Gi memory-limit=100%").Alloc(10 * GiB)
			time.Sleep(time.Duration(random.IntN(50_000)) * time.Microsecond)
			began := time.Now()
			held := owner.Alloc(10 * GiB)
			waits[i] = (time.Since(began) - returnDelay).Seconds() * 1000
			owner.Free(held)
		}
		slices.Sort(waits)
		b.ReportMetric(waits[50], "p50-ms")
		b.ReportMetric(waits[98], "p99-ms")
	}
	b.ReportMetric(0, "ns/op")
}

// BenchmarkAllocation gives the CPU time of freeing and allocating 2Mi with 2Gi live: under a plain cap, inside a guarantee, and beyond it.
func BenchmarkAllocation(b *testing.B) {
	node := lab.StartNode(b, "h100", func(c *simgpu.Config) { c.Instant = true })
	for b.Loop() {
		least := map[string]float64{}
		for range 5 {
			for name, keys := range map[string]string{"plain": "memory=8Gi", "inside": "memory=8Gi memory-limit=16Gi", "borrowed": "memory=1Gi memory-limit=16Gi"} {
				var ns float64
				_, err := fmt.Sscan(lab.Output(b, node.Exec(lab.Keys(keys), lab.Built(b, "test/cost"), "pair", fmt.Sprint(2*MiB), "1000", "newest")), &ns)
				if lab.Check(b, err); least[name] == 0 || ns < least[name] {
					least[name] = ns
				}
			}
		}
		for name, ns := range least {
			b.ReportMetric(ns, name+"-ns")
		}
	}
	b.ReportMetric(0, "ns/op")
}
