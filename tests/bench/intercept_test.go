// Package bench measures what gpu-shared adds, beside the same work without it.
package bench

import (
	"flag"
	"math"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/intercept"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

var peer = flag.String("peer", "", "a library to preload and measure too; it takes its settings from the environment")

// A cost is a run of c/cost.c, with the most that we may add to it, if there is a target.
type cost struct {
	name, args, unit string
	idle             int // other processes in the share
	target           float64
}

var costs = []cost{
	{"launch", "launch", "ns", 0, 2},
	{"pair/2Mi/1-live", "pair 2097152 1 newest", "ns", 0, 80},
	{"pair/2Mi/1000-live", "pair 2097152 1000 newest", "ns", 0, 80},
	{"pair/2Mi/100000-live", "pair 2097152 100000 newest", "ns", 0, 80},
	{"pair/2Mi/100000-live-oldest", "pair 2097152 100000 oldest", "ns", 0, 80},
	{"pair/2Mi/100000-live-random", "pair 2097152 100000 random", "ns", 0, 150},
	{"pair/4Ki/1-live", "pair 4096 1 newest", "ns", 0, 80},
	{"pair/4Ki/100000-live", "pair 4096 100000 newest", "ns", 0, 80},
	{"pair/4Ki/100000-live-oldest", "pair 4096 100000 oldest", "ns", 0, 80},
	{"pair/4Ki/100000-live-random", "pair 4096 100000 random", "ns", 0, 150},
	{"pair/2Mi/64-idle-processes", "pair 2097152 1 newest", "ns", 64, 240},
	{"pair/async", "async", "ns", 0, math.Inf(1)},
	{"heap/2Mi/100000-live", "heap 2097152 100000", "B", 0, 64},
	{"heap/4Ki/100000-live", "heap 4096 100000", "B", 0, 64},
	{"start", "start", "ns", 0, 300_000},
	{"no-cuda", "nothing", "ns", 0, math.Inf(1)},
}

// A way is one way to run the program, with the least figure that it has given.
type way struct {
	env   []string
	least float64
}

func (w *way) command(b *testing.B, args string) *exec.Cmd {
	cmd := exec.Command(lab.Built(b, "test/cost"), strings.Fields(args)...)
	cmd.Env = append(os.Environ(), w.env...)
	return cmd
}

func (w *way) measure(b *testing.B, args string) {
	figure, err := strconv.ParseFloat(lab.Output(b, w.command(b, args)), 64)
	lab.Check(b, err)
	w.least = min(w.least, figure)
}

func (w *way) startIdle(b *testing.B) {
	cmd := w.command(b, "idle")
	_, err := cmd.StdinPipe()
	lab.Check(b, err)
	p := lab.Start(b, cmd)
	lab.Await(b, "an idle process", func() bool { return p.Stdout() != "" || p.Exited() })
	if p.Exited() {
		b.Fatal("an idle process ended")
	}
}

// BenchmarkIntercept runs each cost bare, through our library and through the peer, in turns.
func BenchmarkIntercept(b *testing.B) {
	for _, c := range costs {
		b.Run(c.name, func(b *testing.B) {
			sim, err := simgpu.Start(simgpu.Config{Models: "h100+mib=400000", Instant: true})
			lab.Check(b, err)
			b.Cleanup(func() { lab.Check(b, sim.Close()) })
			sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 0 })
			share := intercept.NewShare(b, lab.Built(b, "libexec/gpu-shared/host"), sim.LibraryDir(),
				intercept.GPU{UUID: sim.Cards()[0].UUID, Cap: 300 * lab.GiB})

			path := "LD_LIBRARY_PATH=" + sim.LibraryDir()
			ways := []*way{
				{[]string{path}, math.Inf(1)},
				{[]string{"LD_LIBRARY_PATH=" + share.Dir + ":" + sim.LibraryDir()}, math.Inf(1)},
			}
			if *peer != "" {
				ways = append(ways, &way{[]string{path, "LD_PRELOAD=" + *peer}, math.Inf(1)})
			}
			for _, w := range ways[1:] {
				for range c.idle {
					w.startIdle(b)
				}
			}
			for b.Loop() {
				for _, w := range ways {
					w.measure(b, c.args)
				}
			}
			report(b, c, ways)
		})
	}
}

func report(b *testing.B, c cost, ways []*way) {
	bare := ways[0].least
	added := ways[1].least - bare
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bare, "bare-"+c.unit)
	b.ReportMetric(added, "ours-added-"+c.unit)
	if len(ways) > 2 {
		b.ReportMetric(ways[2].least-bare, "peer-added-"+c.unit)
	}
	if !math.IsInf(c.target, 1) {
		b.ReportMetric(added/c.target, "x-target")
	}
}
