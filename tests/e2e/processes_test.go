package e2e

import (
	"fmt"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// A process that only draws has no slot in the usage page.
func TestAContainerThatSeesTheHostsProcessesIsShownOnlyItsOwn(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4")
	docker := node.Docker("26")
	var draws []*probe.Probe
	for range 2 {
		p := probe.Start(t, docker.Run(lab.Container{Request: memory("1Gi"), Env: []string{"SIMGPU_LISTS=graphics"}, Flags: []string{"--pid=host"}}))
		p.Must("driver /.gpu-shared/driver/libcuda.so")
		draws = append(draws, p.Context(0))
	}
	for _, p := range draws {
		if got, want := fmt.Sprint(p.Must("graphics 0")), fmt.Sprint([]int{1, p.PID()}); got != want {
			t.Errorf("the count and the first pid are %s, want %s", got, want)
		}
	}
}
