// Package park tests parking, with the real library and the real daemon on simulated cards.
package park

import (
	"encoding/binary"
	"fmt"
	"path/filepath"
	"slices"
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
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// rig is a node with parking on, whose driver copies twenty times as fast as a real one.
type rig struct {
	*lab.Node
	t lab.TB
}

func newRig(t lab.TB, models string, options ...func(*simgpu.Config)) rig {
	t.Helper()
	r := rig{lab.NewNode(t, models, options...), t}
	r.Sim.Tune(func(k *simgpu.Knobs) {
		k.CheckpointTime, k.CheckpointPerGiB, k.RestorePerGiB = 15*time.Millisecond, 20*time.Millisecond, 10*time.Millisecond
	})
	r.Configure("[parking]\nhost-memory = \"64Gi\"")
	r.StartDaemon()
	return r
}

// start runs a tenant under exec, which holds that much in a pattern.
func (r rig) start(keys string, size uint64) *probe.Probe {
	r.t.Helper()
	return hold(probe.Start(r.t, r.Exec(lab.Keys(keys))), size)
}

func hold(p *probe.Probe, size uint64) *probe.Probe {
	p.Context(0).Must("mark %d", size)
	p.Must("check")
	return p
}

func (r rig) run(args ...string) string {
	r.t.Helper()
	return lab.Output(r.t, r.CLI(args...))
}

// share also checks that no card is overbooked.
func (r rig) share(name string) client.ShareStatus {
	r.t.Helper()
	status := r.Status()
	for _, g := range status.GPUs {
		if g.Booked > g.Usable {
			r.t.Errorf("GPU %d has %v booked of %v", g.Index, g.Booked, g.Usable)
		}
	}
	i := slices.IndexFunc(status.Shares, func(s client.ShareStatus) bool { return s.Owner.Name == name })
	if i < 0 {
		r.t.Fatalf("no share is named %s", name)
	}
	return status.Shares[i]
}

func (r rig) await(name string, state client.State) {
	r.t.Helper()
	lab.Await(r.t, fmt.Sprint(name, " to be ", state), func() bool { return r.share(name).State == state })
}

func (r rig) awaitIdle(name string, seconds float64) {
	r.t.Helper()
	lab.Await(r.t, name+" to be idle", func() bool { return r.share(name).Parking.IdleSeconds >= seconds })
}

func (r rig) awaitCalled(name string) {
	r.t.Helper()
	lab.Await(r.t, name+" to wait for room", func() bool { return !r.share(name).Parking.WaitingSince.IsZero() })
}

func (r rig) is(name string, state client.State) {
	r.t.Helper()
	if got := r.share(name).State; got != state {
		r.t.Errorf("%s is %s, want %s", name, got, state)
	}
}

// The steps in the low bits of a limits page's order.
const (
	orderRun = iota
	orderLock
	orderLeave
)

func (r rig) awaitOrder(s client.ShareStatus, step uint32) {
	r.t.Helper()
	lab.Await(r.t, fmt.Sprint("the order ", step), func() bool {
		page := lab.ReadFile(r.t, filepath.Join(r.StateDir(), "shares", string(s.ID), "limits"))
		return binary.NativeEndian.Uint32([]byte(page[36:40]))&3 == step
	})
}

// later sends a command, and gives a function that waits for its success.
func later(t lab.TB, p *probe.Probe, command string) (wait func()) {
	done := make(chan error, 1)
	go func() { _, err := p.Do("%s", command); done <- err }()
	return func() { t.Helper(); lab.Check(t, <-done) }
}

func (r rig) checkNoHarm() {
	r.t.Helper()
	for _, e := range slices.Concat(r.Events(client.EventKill), r.Events(client.EventOverrun), r.Events(client.EventWarning)) {
		r.t.Errorf("%s", e.Message)
	}
}
