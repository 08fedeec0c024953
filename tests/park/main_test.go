// Package park tests parking, with the real library and the real daemon on simulated cards.
package park

import (
	"fmt"
	"slices"
	"testing"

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

// rig is a node with parking on.
type rig struct {
	*lab.Node
	t lab.TB
}

func newRig(t lab.TB, models string, options ...func(*simgpu.Config)) rig {
	t.Helper()
	return rig{lab.StartParkingNode(t, models, options...), t}
}

// start runs a tenant under exec, which holds that much in a pattern.
func (r rig) start(keys string, size uint64) *probe.Probe {
	r.t.Helper()
	return probe.Start(r.t, r.Exec(lab.Keys(keys))).Hold(size)
}

func (r rig) run(args ...string) string {
	r.t.Helper()
	return lab.Output(r.t, r.CLI(args...))
}

func (r rig) await(name string, state client.State) {
	r.t.Helper()
	lab.Await(r.t, fmt.Sprint(name, " to be ", state), func() bool { return r.Share(name).State == state })
}

func (r rig) is(name string, state client.State) {
	r.t.Helper()
	if got := r.Share(name).State; got != state {
		r.t.Errorf("%s is %s, want %s", name, got, state)
	}
}

func (r rig) checkNoHarm() {
	r.t.Helper()
	for _, e := range slices.Concat(r.Events(client.EventKill), r.Events(client.EventOverrun), r.Events(client.EventWarning)) {
		r.t.Errorf("%s", e.Message)
	}
}
