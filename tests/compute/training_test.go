package compute

import (
	"fmt"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// The shapes of real training.
const (
	limitedByPython = "--pace 40000"
	withWorkOnCPU   = "--burst 50 --overlap 25000000"
)

// ranks gives two that meet after so many kernels. Each job on a node needs a number of its own.
func ranks(job, kernels int) string {
	return fmt.Sprintf("--processes 2 --ranks --job %d --meet %d", job, kernels)
}

func TestRanksThatMeetGetTheirCeilingsWorth(t *testing.T) {
	t.Parallel()
	for name, s := range map[string]spec{
		"at each step":    {limit: 30, kernel: 20 * ms, options: ranks(0, 1)},
		"at each instant": {limit: 30, kernel: 100 * us, options: ranks(0, 3)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "h100,h100")
			l := run(t, node, s)[0]
			awaitWork(t, node, l, 400*ms)
			awaitParts(t, node, "most of 30", 1500*ms, func(each []float64) bool { return each[0] > 20 && each[0] < 35 }, l)
		})
	}
}

func TestLoopThatLeavesGapsIsChargedForItsKernelsAlone(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	l := run(t, node, spec{limit: 90, kernel: 10 * us, options: limitedByPython})[0]
	awaitWork(t, node, l, 300*ms)
	l.do("rest")
	lab.Await(t, "status to agree with the card", func() bool {
		ratio := node.Status().Shares[0].Use[0].GPUSeconds / take(node, l).work[0].Seconds()
		return ratio > 0.7 && ratio < 2 // with the gaps it would be 4
	})
}

func TestQueueGrowsLongEnoughToCoverWorkOnTheCPU(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	l := run(t, node, spec{limit: 99, kernel: ms, options: withWorkOnCPU})[0]
	awaitParts(t, node, "more than a short queue allows", 500*ms, func(each []float64) bool { return each[0] > 85 }, l)
}

// BenchmarkTraining gives each tenant's work in percent of the time, and all of it over that with no terms.
// A rank's work is on the first card.
func BenchmarkTraining(b *testing.B) {
	for _, c := range []struct {
		name  string
		specs []spec
	}{
		{"ranks-under-30/1x20ms", []spec{{0, 30, 20 * ms, ranks(0, 1) + " --burst 1"}}},
		{"ranks-under-30/20x1ms", []spec{{0, 30, ms, ranks(0, 20)}}},
		{"ranks-under-30/3x100µs", []spec{{0, 30, 100 * us, ranks(0, 3)}}},
		{"ranks-under-99/3x100µs", []spec{{0, 99, 100 * us, ranks(0, 3)}}},
		{"two-jobs/1x20ms", []spec{{50, 0, 20 * ms, ranks(0, 1) + " --burst 1"}, {50, 0, 20 * ms, ranks(1, 1) + " --burst 1"}}},
		{"two-jobs/20x1ms", []spec{{50, 0, ms, ranks(0, 20)}, {50, 0, ms, ranks(1, 20)}}},
		{"beside-python/50", []spec{{50, 0, ms, ""}, {50, 0, 10 * us, limitedByPython}}},
		{"beside-python/80", []spec{{80, 0, ms, ""}, {20, 0, 10 * us, limitedByPython}}},
		{"beside-python/slow", []spec{{50, 0, ms, ""}, {50, 0, 20 * us, "--pace 300000"}}},
		{"beside-python/60-percent", []spec{{40, 0, ms, ""}, {60, 0, 24 * us, limitedByPython}}},
		{"python-under-30", []spec{{0, 30, 10 * us, limitedByPython}}},
		{"python-under-10", []spec{{0, 10, 10 * us, limitedByPython}}},
		{"work-on-cpu/under-99", []spec{{0, 99, ms, withWorkOnCPU}}},
		{"work-on-cpu/under-80", []spec{{0, 80, ms, withWorkOnCPU}}},
		{"work-on-cpu/beside-a-service", []spec{{0, 0, ms, withWorkOnCPU}, {30, 0, 200 * us, "--burst 1 --pause 50000000"}}},
	} {
		b.Run(c.name, func(b *testing.B) {
			samples := measure(b, newBench(b), *length, c.specs...)
			each, total := samples[len(samples)-1].since(samples[0])
			for i, part := range each {
				b.ReportMetric(part, fmt.Sprintf("%%-tenant-%d", i))
			}
			b.ReportMetric(100*total/totalOf(measure(b, newBench(b), warmUp+2*time.Second, unpaced(c.specs)...)), "%-of-unpaced-work")
		})
	}
}
