package compute

import (
	"flag"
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

// The tiny kernels make the library expect more of them.
func TestTrainerBelowAServiceQueuesFewOfTheLongKernelsThatFollowItsTinyOnes(t *testing.T) {
	t.Parallel()
	const kernel = 11 * ms
	node := lab.StartNode(t, "h100")
	startAt(t, node, "high", spec{})
	trainer := run(t, node, spec{kernel: kernel, options: "--tiny 300 --burst 20"})[0]
	awaitWork(t, node, trainer, 500*ms)
	long := 0
	for range 50 {
		time.Sleep(7 * ms)
		if launched := time.Duration(trainer.do("launched")[0]); launched-take(node, trainer).work[0] > 3*kernel {
			long++
		}
	}
	if long > 5 {
		t.Errorf("it had more than three kernels queued %d times in 50", long)
	}
}

const requestTime = 20 * ms

var requests = flag.Int("requests", 1000, "how many requests a p99 is taken over")

// serve runs a service beside some trainers. It gives the service's p99 latency, and each side's part of the time.
func serve(b *testing.B, priority string, service spec, trainers ...spec) (p99, own, theirs float64) {
	node := newBench(b)
	first := startAt(b, node, priority, service)
	loads := append([]*load{first}, run(b, node, trainers...)...)
	time.Sleep(warmUp / 2)
	first.do("run")
	before := take(node, loads...)
	var latencies []int
	for len(latencies) < *requests {
		time.Sleep(2 * time.Second)
		latencies = first.do("latencies")
	}
	each, total := take(node, loads...).since(before)
	for _, l := range loads {
		l.end()
	}
	latencies = latencies[:*requests]
	slices.Sort(latencies)
	return float64(latencies[len(latencies)*99/100]), each[0], total - each[0]
}

// BenchmarkPriority sets a service beside trainers against the same service alone, with the same arrivals.
func BenchmarkPriority(b *testing.B) {
	arriving := func(load, clump int) spec {
		return spec{kernel: requestTime / 40, options: fmt.Sprintf("--burst 40 --every %d --clump %d", int(requestTime)*100/load, clump)}
	}
	one := func(kernel time.Duration) []spec { return busy(kernel, 0) }
	for _, c := range []struct {
		name     string
		service  spec
		trainers [][]spec
	}{
		{"load=30", arriving(30, 1), [][]spec{one(100 * us), one(2 * ms), busy(2*ms, 0, 0, 0), one(5 * ms), one(20 * ms)}},
		{"load=60-in-fours", arriving(60, 4), [][]spec{one(2 * ms)}},
		{"tiny-kernels-for-20ms", spec{kernel: 5 * us, options: limitedByPython + " --burst 500"}, [][]spec{one(2 * ms)}},
		{"tiny-kernels-for-2ms", spec{kernel: 5 * us, options: limitedByPython + " --burst 50"}, [][]spec{one(2 * ms)}},
	} {
		b.Run(c.name, func(b *testing.B) {
			alone, _, _ := serve(b, "high", c.service)
			for _, trainers := range c.trainers {
				b.Run(fmt.Sprintf("%d-of-%v", len(trainers), trainers[0].kernel), func(b *testing.B) {
					p99, own, theirs := serve(b, "high", c.service, trainers...)
					b.ReportMetric(p99/alone, "x-p99-alone")
					b.ReportMetric(own, "%-service")
					b.ReportMetric(100*theirs/(100-own), "%-of-idle-time-used")
				})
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
