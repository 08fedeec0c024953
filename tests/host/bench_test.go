package host

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// byTurns reports the median time of some work with the bare driver, and what a share adds to that.
func byTurns(b *testing.B, m machine, work func(env ...string) time.Duration) {
	var ours, bare []time.Duration
	for b.Loop() {
		ours = append(ours, work())
		m.AwaitShares(0)
		bare = append(bare, work("LD_LIBRARY_PATH="+m.Sim.LibraryDir()))
	}
	slices.Sort(ours)
	slices.Sort(bare)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(bare[len(bare)/2].Seconds()*1000, "bare-ms")
	b.ReportMetric((ours[len(ours)/2]-bare[len(bare)/2]).Seconds()*1000, "added-ms")
}

func timed(p *probe.Probe, command string) time.Duration {
	defer p.Close()
	began := time.Now()
	p.Must("%s", command)
	return time.Since(began)
}

// BenchmarkJoin times the loading of libcuda and cuInit.
func BenchmarkJoin(b *testing.B) {
	m := newMachine(b, "t4,t4,t4,t4", "[quota]\nmemory = '24Gi'")
	m.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	byTurns(b, m, func(env ...string) time.Duration { return timed(m.start("alice", env...), "count") })
}

func BenchmarkPyTorchGrowsTo10Gi(b *testing.B) {
	python := lab.Frameworks(b) + "/bin/python"
	m := newMachine(b, "t4", "[quota]\nmemory = '24Gi'")
	m.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	script := lab.TempDir(b) + "/notebook.py"
	lab.WriteFile(b, script, lab.ReadFile(b, lab.Source("tests/frameworks/testdata/notebook.py")), 0o644)
	byTurns(b, m, func(env ...string) time.Duration {
		p := probe.Start(b, plain("alice", m.Command(python, script), env...))
		p.Must("first = marked(MiB)")
		return timed(p, fmt.Sprintf("held = [tensor(20 * MiB) for _ in range(%d)]", 10*GiB/(20*MiB)))
	})
}
