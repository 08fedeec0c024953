package compute

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestHighPriorityGoesFirstAndLeavesGuaranteesAndCanBeChanged(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	high := startAt(t, node, "high", spec{kernel: ms})
	high.do("run")
	loads := append(run(t, node, spec{compute: 20, kernel: ms}, spec{kernel: ms}), high)
	awaitParts(t, node, "20, 1 and 79", time.Second, func(each []float64) bool {
		return each[0] > 15 && each[0] < 25 && each[1] > 0 && each[1] < 5 && each[2] > 65
	}, loads...)
	shares := node.Status().Shares
	if first, last := shares[0].Use[0].HeldSeconds, shares[2].Use[0].HeldSeconds; last <= first {
		t.Errorf("the high tenant was held back for %v s, and the last for %v s", first, last)
	}
	lab.Output(t, node.CLI("set", string(shares[0].ID), "--priority", "low"))
	awaitParts(t, node, "50, 50 and 1", time.Second, func(each []float64) bool { return each[0] > 35 && each[1] > 35 && each[2] < 5 }, loads...)
}

func TestHighTenantThatIsStoppedOrKilledHoldsUpNobody(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "h100")
			high := startAt(t, node, "high", spec{kernel: 5 * ms})
			high.do("run")
			trainer := run(t, node, spec{kernel: 5 * ms})[0]
			awaitWork(t, node, high, 300*ms)
			lab.Check(t, syscall.Kill(high.pids[0], signal))
			awaitParts(t, node, "the whole card", 300*ms, func(each []float64) bool { return each[0] > 80 }, trainer)
		})
	}
}

func TestTenantThatScribblesOnItsPageGainsNothingOverItsPriority(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	start(t, node, spec{})
	high := startAt(t, node, "high", spec{kernel: 5 * ms})
	high.do("run")
	page, err := os.OpenFile(filepath.Join(node.StateDir(), "shares", string(node.Status().Shares[0].ID), "usage"), os.O_WRONLY, 0)
	lab.Check(t, err)
	defer page.Close()
	junk, random := make([]byte, 4096), rand.NewChaCha8([32]byte{})
	lab.Await(t, "three seconds of work", func() bool {
		_, _ = random.Read(junk)
		_, err := page.WriteAt(junk, 0)
		lab.Check(t, err)
		lab.Check(t, page.Chmod(0o600)) // which wakes the daemon
		return take(node, high).work[0] > 3*time.Second
	})
	if held := node.Status().Shares[1].Use[0].HeldSeconds; held > 0.3 {
		t.Errorf("the high tenant was held back for %v s", held)
	}
}

const requestTime = 20 * ms

// serve runs a service beside some trainers. It gives the service's p99 latency, and the part of the time that it left idle which they used.
func serve(b *testing.B, priority string, service spec, trainers ...spec) (p99, used float64) {
	node := newBench(b)
	first := startAt(b, node, priority, service)
	loads := append([]*load{first}, run(b, node, trainers...)...)
	time.Sleep(warmUp / 2)
	first.do("run")
	before := take(node, loads...)
	time.Sleep(*length)
	each, total := take(node, loads...).since(before)
	latencies := first.do("latencies")
	for _, l := range loads {
		l.end()
	}
	slices.Sort(latencies)
	return float64(latencies[len(latencies)*99/100]), 100 * (total - each[0]) / (100 - each[0])
}

// BenchmarkPriority sets a service of 20 ms requests beside trainers against the same service alone, with the same arrivals.
func BenchmarkPriority(b *testing.B) {
	for _, c := range []struct {
		load, clump int
		kernels     []time.Duration
	}{
		{10, 1, []time.Duration{100 * us, 2 * ms}},
		{30, 1, []time.Duration{100 * us, 500 * us, 2 * ms, 5 * ms, 20 * ms}},
		{60, 1, []time.Duration{100 * us, 2 * ms}},
		{10, 4, []time.Duration{2 * ms}},
		{60, 4, []time.Duration{100 * us, 2 * ms}},
	} {
		b.Run(fmt.Sprintf("load=%d/clump=%d", c.load, c.clump), func(b *testing.B) {
			service := spec{kernel: requestTime / 40, options: fmt.Sprintf("--burst 40 --every %d --clump %d", int(requestTime)*100/c.load, c.clump)}
			alone, _ := serve(b, "high", service)
			try := func(priority string, trainers int, kernel time.Duration) {
				b.Run(fmt.Sprintf("%s/trainers=%d/%v", priority, trainers, kernel), func(b *testing.B) {
					p99, used := serve(b, priority, service, slices.Repeat([]spec{{kernel: kernel}}, trainers)...)
					b.ReportMetric(p99/alone, "x-p99-alone")
					b.ReportMetric(used, "%-of-idle-time-used")
				})
			}
			for _, kernel := range c.kernels {
				try("high", 1, kernel)
				try("high", 3, kernel)
			}
			if c.load == 30 {
				try("normal", 1, 2*ms)
			}
		})
	}
}

// BenchmarkPriorityAlone gives what a high priority costs a tenant of 20 µs kernels that has its card to itself.
func BenchmarkPriorityAlone(b *testing.B) {
	work := map[string]float64{}
	for range 3 {
		for _, priority := range []string{"normal", "high"} {
			node := newBench(b)
			l := startAt(b, node, priority, spec{kernel: 20 * us})
			l.do("run")
			work[priority] = max(work[priority], totalOf(watch(node, time.Second, l)))
			l.end()
		}
	}
	b.ReportMetric(100*(work["normal"]/work["high"]-1), "%-added")
}
