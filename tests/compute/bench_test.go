package compute

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

var (
	length   = flag.Duration("length", 9*time.Second, "how long each case runs")
	skipTurn = flag.Bool("events-skip-turn", false, "let the simulator stamp an event without a wait for its context's turn")
)

const (
	us = time.Microsecond
	ms = time.Millisecond

	warmUp = time.Second
	window = 5 * time.Second
	step   = 50 * ms
)

func newBench(b *testing.B) *lab.Node {
	node := lab.StartNode(b, "h100,h100")
	node.Sim.Tune(func(k *simgpu.Knobs) {
		k.SetRealCosts()
		k.EventsSkipTurn = *skipTurn
	})
	b.ReportMetric(0, "ns/op")
	return node
}

// watch samples the tenants' work for a while.
func watch(node *lab.Node, duration time.Duration, loads ...*load) (samples []sample) {
	tick := time.NewTicker(step)
	defer tick.Stop()
	for start := time.Now(); time.Since(start) < duration; <-tick.C {
		samples = append(samples, take(node, loads...))
	}
	return append(samples, take(node, loads...))
}

// measure runs tenants side by side and then ends them. It leaves out the first second.
func measure(b *testing.B, node *lab.Node, duration time.Duration, specs ...spec) []sample {
	loads := run(b, node, specs...)
	time.Sleep(warmUp)
	samples := watch(node, duration-warmUp, loads...)
	for _, l := range loads {
		l.end()
	}
	return samples
}

func totalOf(samples []sample) float64 {
	_, total := samples[len(samples)-1].since(samples[0])
	return total
}

// worst gives the furthest that any tenant is, in any window, from its ceiling as a part of
// the time, or else from its guarantee as a part of all the work.
func worst(b *testing.B, samples []sample, specs []spec) (points float64) {
	windows := 0
	for i, first := range samples {
		j := slices.IndexFunc(samples[i:], func(s sample) bool { return s.at.Sub(first.at) >= window })
		if j < 0 {
			break
		}
		windows++
		each, total := samples[i+j].since(first)
		for k, s := range specs {
			if s.limit == 0 {
				each[k] *= 100 / total
			}
			if off := each[k] - float64(cmp.Or(s.limit, s.compute)); math.Abs(off) > math.Abs(points) {
				points = off
			}
		}
	}
	if windows == 0 {
		b.Fatalf("-length must be more than %v", warmUp+window)
	}
	return math.Abs(points)
}

func unpaced(specs []spec) []spec {
	specs = slices.Clone(specs)
	for i := range specs {
		specs[i].compute, specs[i].limit = 0, 0
	}
	return specs
}

func busy(kernel time.Duration, computes ...int) (specs []spec) {
	for _, compute := range computes {
		specs = append(specs, spec{compute: compute, kernel: kernel})
	}
	return specs
}

// BenchmarkShares gives each case's worst error, and its total work beside that with no pacing.
func BenchmarkShares(b *testing.B) {
	type contest struct {
		name  string
		specs []spec
	}
	var cases []contest
	for _, kernel := range []time.Duration{20 * us, ms, 20 * ms} {
		cases = append(cases,
			contest{"30-70/" + kernel.String(), busy(kernel, 30, 70)},
			contest{"10-20-70/" + kernel.String(), busy(kernel, 10, 20, 70)},
			contest{"4x5-4x20/" + kernel.String(), busy(kernel, 5, 5, 5, 5, 20, 20, 20, 20)})
	}
	for _, c := range append(cases, []contest{
		{"20µs-against-20ms", []spec{{50, 0, 20 * us, ""}, {50, 0, 20 * ms, ""}}},
		{"graphs-against-plain", []spec{{50, 0, 200 * us, "--route cuGraphLaunch"}, {50, 0, 200 * us, ""}}},
		{"1-against-8-processes/1ms", []spec{{50, 0, ms, ""}, {50, 0, ms, "--processes 8"}}},
		{"1-against-8-processes/20ms", []spec{{50, 0, 20 * ms, ""}, {50, 0, 20 * ms, "--processes 8"}}},
		{"1-against-4-streams", []spec{{50, 0, ms, ""}, {50, 0, ms, "--streams 4"}}},
		{"never-against-always-synchronising", []spec{{50, 0, 200 * us, ""}, {50, 0, 200 * us, "--burst 1"}}},
		{"30-70/100ms", busy(100*ms, 30, 70)},
		{"30-70/500ms", busy(500*ms, 30, 70)},
	}...) {
		b.Run(c.name, func(b *testing.B) {
			node := newBench(b)
			samples := measure(b, node, *length, c.specs...)
			b.ReportMetric(worst(b, samples, c.specs), "points-off")
			baseline := measure(b, node, warmUp+max(2*time.Second, min(100*c.specs[0].kernel, *length)), unpaced(c.specs)...)
			b.ReportMetric(100*totalOf(samples)/totalOf(baseline), "%-of-unpaced-work")
		})
	}
}

// BenchmarkLimits gives the worst error of a ceiling, alone on a card and with no daemon.
func BenchmarkLimits(b *testing.B) {
	var specs []spec
	for _, limit := range []int{10, 30, 50} {
		for _, kernel := range []time.Duration{20 * us, ms, 20 * ms} {
			specs = append(specs, spec{limit: limit, kernel: kernel})
		}
	}
	for _, s := range append(specs, spec{0, 30, 200 * us, "--burst 1"}, spec{0, 30, ms, "--processes 8"},
		spec{0, 30, 200 * us, "--streams 0 --blocking --burst 7 --pause 200000"},
		spec{0, 30, 100 * ms, ""}, spec{0, 30, 500 * ms, ""}) {
		b.Run(strings.TrimSpace(fmt.Sprintf("%d/%v %s", s.limit, s.kernel, s.options)), func(b *testing.B) {
			b.ReportMetric(worst(b, measure(b, lab.NewNode(b, "h100"), *length, s), []spec{s}), "points-off")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkMixedTerms gives the worst error in any window, where some busy tenants have no guarantee.
func BenchmarkMixedTerms(b *testing.B) {
	for name, c := range map[string]struct{ specs, want []spec }{
		"30-none":        {busy(ms, 30, 0), busy(ms, 50, 50)},
		"70-none":        {busy(ms, 70, 0), busy(ms, 70, 30)},
		"60-2-none-none": {busy(ms, 60, 2, 0, 0), busy(ms, 60, 13, 13, 13)},
		"limit-30-none":  {[]spec{{limit: 30, kernel: ms}, {kernel: ms}}, []spec{{limit: 30}, {compute: 70}}},
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportMetric(worst(b, measure(b, newBench(b), *length, c.specs...), c.want), "points-off")
		})
	}
}

// BenchmarkNeighbourGoesIdle gives the part of the card that a tenant has in the half second
// that begins 200 ms after its neighbour's last launch, over several tries.
func BenchmarkNeighbourGoesIdle(b *testing.B) {
	for _, kernel := range []time.Duration{20 * us, ms, 20 * ms} {
		b.Run(kernel.String(), func(b *testing.B) {
			node := newBench(b)
			loads := run(b, node, busy(kernel, 30, 70)...)
			// Whole kernels are too coarse for so short a time.
			read := func() (time.Time, time.Duration) {
				return time.Now(), node.Sim.Cards()[0].Work[loads[0].pids[0]].GPUTime
			}
			var parts []float64
			for range 7 {
				time.Sleep(700 * ms)
				loads[1].do("rest")
				time.Sleep(200 * ms)
				from, before := read()
				time.Sleep(500 * ms)
				to, after := read()
				parts = append(parts, 100*float64(after-before)/float64(to.Sub(from)))
				loads[1].do("run")
			}
			slices.Sort(parts)
			b.ReportMetric(parts[0], "least-%")
			b.ReportMetric(parts[len(parts)/2], "median-%")
		})
	}
}

// BenchmarkLightService gives the p99 latency of a service's bursts beside a busy tenant, and
// what that tenant gets done, both against the same with no pacing. A stall of the machine
// decides one run's p99, so each figure is the median of five pairs of runs.
func BenchmarkLightService(b *testing.B) {
	for _, service := range []spec{
		{30, 0, 200 * us, "--burst 1 --pause 10000000"},
		{30, 0, 500 * us, "--burst 10 --pause 30000000"},
	} {
		b.Run(service.kernel.String()+" "+service.options, func(b *testing.B) {
			node := newBench(b)
			try := func(specs []spec) (p99, neighbour float64) {
				loads := run(b, node, specs...)
				samples := watch(node, *length, loads[1])
				latencies := loads[0].do("latencies")
				slices.Sort(latencies)
				loads[0].end()
				loads[1].end()
				return float64(latencies[len(latencies)*99/100]), totalOf(samples)
			}
			specs := []spec{service, {70, 0, ms, ""}}
			var slower, work []float64
			for range 5 {
				p99, neighbour := try(specs)
				plainP99, plainNeighbour := try(unpaced(specs))
				slower, work = append(slower, p99/plainP99), append(work, 100*neighbour/plainNeighbour)
			}
			slices.Sort(slower)
			slices.Sort(work)
			b.ReportMetric(slower[len(slower)/2], "x-unpaced-p99")
			b.ReportMetric(slower[len(slower)-1], "x-at-worst")
			b.ReportMetric(work[len(work)/2], "%-of-neighbour's-unpaced-work")
		})
	}
}

// BenchmarkShortKernels gives the time that throttling adds to a stream of 20 µs kernels, in a
// tenant that is timed but never has to wait. Each figure is from the best half second of each side.
func BenchmarkShortKernels(b *testing.B) {
	for _, options := range []string{"--streams 1", "--streams 0", "--streams 0 --blocking", "--streams 0 --route cuLaunchKernel_ptsz", "--green"} {
		b.Run(options, func(b *testing.B) {
			node := newBench(b)
			start(b, node, spec{}) // a neighbour, so that a guarantee brings throttling
			best := func(s spec) (most float64) {
				samples := measure(b, node, warmUp+2*time.Second, s)
				for i, later := range samples[10:] {
					_, total := later.since(samples[i])
					most = max(most, total)
				}
				return most
			}
			added := 100 * (best(spec{0, 0, 20 * us, options})/best(spec{50, 0, 20 * us, options}) - 1)
			b.ReportMetric(added, "%-added")
		})
	}
}

// BenchmarkLaunch gives the CPU time added to a launch. The paced figure includes the
// simulated driver's time in the calls that pacing makes.
func BenchmarkLaunch(b *testing.B) {
	node := lab.StartNode(b, "h100", func(c *simgpu.Config) { c.Instant = true })
	node.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	start(b, node, spec{}) // a neighbour, so that a guarantee brings pacing
	cost := lab.Built(b, "test/cost")
	least := []float64{math.Inf(1), math.Inf(1), math.Inf(1)}
	for range 7 {
		for i, output := range []string{
			lab.Output(b, node.Command(cost, "launch")),
			lab.Output(b, node.Exec(spec{}.request(), cost, "launch")),
			lab.Output(b, node.Exec(spec{compute: 50}.request(), cost, "launch")),
		} {
			figure, err := strconv.ParseFloat(output, 64)
			lab.Check(b, err)
			least[i] = min(least[i], figure)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(least[1]-least[0], "unpaced-added-ns")
	b.ReportMetric(least[2]-least[0], "paced-added-ns")
}
