// Package frameworks runs real PyTorch and llama.cpp in shares, on the simulator's double of the CUDA runtime.
package frameworks

import (
	"errors"
	"os/exec"
	"slices"
	"strconv"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB

	native, expandable, async = "backend:native", "expandable_segments:True", "backend:cudaMallocAsync"

	borrower = "name=borrower memory=2Gi memory-limit=12Gi"
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// rig is a node with parking on, whose driver copies twenty times as fast as a real one.
type rig struct {
	*lab.Node
	t    lab.TB
	tool string
}

func newRig(t lab.TB, models string, options ...func(*simgpu.Config)) rig {
	t.Helper()
	tool := lab.Frameworks(t)
	r := rig{lab.NewNode(t, models, options...), t, tool}
	r.Sim.Tune(func(k *simgpu.Knobs) {
		k.CheckpointTime, k.CheckpointPerGiB, k.RestorePerGiB = 15*time.Millisecond, 20*time.Millisecond, 10*time.Millisecond
	})
	r.Configure("[parking]\nhost-memory = \"64Gi\"")
	r.StartDaemon()
	return r
}

func eachAllocator(t *testing.T, test func(t *testing.T, r rig, allocator string)) {
	t.Parallel()
	for _, allocator := range []string{native, expandable, async} {
		t.Run(allocator, func(t *testing.T) {
			t.Parallel()
			test(t, newRig(t, "t4"), allocator)
		})
	}
}

func (r rig) python(allocator, script string) []string {
	return []string{"env", "PYTORCH_ALLOC_CONF=" + allocator, r.tool + "/bin/python", lab.Source("tests/frameworks/testdata", script)}
}

// notebook runs testdata/notebook.py, whose commands are Python.
type notebook struct {
	*probe.Probe
	t lab.TB
}

func (r rig) notebook(keys, allocator string) notebook {
	r.t.Helper()
	return r.start(r.Exec(lab.Keys(keys), r.python(allocator, "notebook.py")...))
}

func (r rig) start(cmd *exec.Cmd) notebook {
	r.t.Helper()
	n := notebook{probe.Start(r.t, cmd), r.t}
	n.Must("live = marked(16 * MiB)")
	return n
}

func (n notebook) figures(cell string) (figures []int) {
	n.t.Helper()
	for _, text := range n.Must("%s", cell) {
		figure, err := strconv.Atoi(text)
		lab.Check(n.t, err)
		figures = append(figures, figure)
	}
	return figures
}

func (n notebook) runsOut(cell string) {
	n.t.Helper()
	if _, err := n.Do("%s", cell); !errors.Is(err, probe.OutOfMemory) {
		n.t.Fatalf("%s gave %v, want OutOfMemoryError", cell, err)
	}
}

// checkWhole checks that the notebook has its data, and ends it.
func (n notebook) checkWhole() {
	n.t.Helper()
	n.Must("assert is_marked(live)")
	if status := n.Close(); status != 0 {
		n.t.Errorf("the notebook ended with status %d", status)
	}
}

func (n notebook) checkSilent() {
	n.t.Helper()
	if said := n.Stderr(); said != "" {
		n.t.Errorf("the notebook said %q", said)
	}
}

func (r rig) owner(keys string) *probe.Probe {
	r.t.Helper()
	return probe.Start(r.t, r.Exec(lab.Keys(keys))).Context(0)
}

func (r rig) run(args ...string) {
	r.t.Helper()
	lab.Output(r.t, r.CLI(args...))
}

func (r rig) share(name string) client.ShareStatus {
	r.t.Helper()
	shares := r.Status().Shares
	i := slices.IndexFunc(shares, func(s client.ShareStatus) bool { return s.Owner.Name == name })
	if i < 0 {
		r.t.Fatalf("no share is named %s", name)
	}
	return shares[i]
}

func (r rig) checkNoHarm() {
	r.t.Helper()
	for _, e := range slices.Concat(r.Events(client.EventKill), r.Events(client.EventOverrun), r.Events(client.EventWarning)) {
		r.t.Errorf("%s", e.Message)
	}
}
