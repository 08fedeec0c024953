package e2e

import (
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// refused returns a container that only has to start, to fail the test.
func refused(request lab.Request, env ...string) lab.Container {
	return lab.Container{Request: request, Env: env, Args: []string{"true"}}
}

func TestEnginesShowWhyAContainerWasRefused(t *testing.T) {
	lab.Slow(t)
	onEach(t, lab.Engines, func(t *testing.T, name string) {
		node := lab.StartNode(t, "rtx2080ti")
		engine := node.Engine(name)
		lab.Fails(t, engine.Run(refused(memory("4096"))), "gpu-shared", "4096", "unit")
		node.AwaitEmpty()

		holder := probe.Start(t, engine.Run(lab.Container{Request: memory("8Gi")}))
		lab.Fails(t, engine.Run(refused(memory("4Gi"))), "4Gi", "RTX 2080 Ti", "gpu-shared status")
		holder.Close()
		node.AwaitEmpty()

		node.StopDaemon()
		lab.Fails(t, engine.Run(refused(memory("4Gi"))), "daemon is not running", "gpu-shared daemon")
		if got := lab.Output(t, engine.Run(lab.Container{Args: []string{"echo", "ran"}})); got != "ran" {
			t.Errorf("a container that asks for nothing printed %q", got)
		}
		node.StartDaemon()
		node.AwaitEmpty()
	})
}

func TestSlipNeverLeavesAContainerUncapped(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	for _, slip := range []struct {
		container lab.Container
		words     []string
	}{
		{refused(memory("")), []string{"gpu-shared.io/memory", "empty"}},
		{refused(nil, "GPU_SHARED_MEMORY="), []string{"GPU_SHARED_MEMORY", "empty"}},
		{refused(memory("0")), []string{"gpu-shared.io/memory"}},
		{refused(memory("-1")), []string{"gpu-shared.io/memory", "-1"}},
		{refused(memory("1e30")), []string{"gpu-shared.io/memory", "1e30"}},
		{refused(memory("1,5Gi")), []string{"1,5Gi", "comma"}},
		{refused(lab.Request{"memroy": "4Gi"}), []string{"gpu-shared.io/memroy", "memory"}},
		{refused(nil, "GPU_SHARED_MEM=4Gi"), []string{"GPU_SHARED_MEM", "GPU_SHARED_MEMORY"}},
		{refused(lab.Request{"isolation": "none", "memory": "1Gi"}), []string{"memory"}},
		{refused(lab.Request{"memory": "1Gi", "compute": "0.3"}), []string{"0.3", "30%"}},
		{refused(lab.Request{"memory": "1Gi", "devices": "3"}), []string{"GPU", "3"}},
		{refused(lab.Request{"memory": "1Gi", "gpus": "2"}), []string{"2", "GPU"}},
	} {
		lab.Fails(t, runc.Run(slip.container), slip.words...)
	}
	node.AwaitEmpty()
}

func TestCapLargerThanTheCardIsRefused(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	lab.Fails(t, node.Runc().Run(refused(memory("12Gi"))), "12Gi", "RTX 2080 Ti")
	node.AwaitEmpty()
}

func TestCreateThatFailsInRuncLeavesNoBooking(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	// The one fails before the hooks run, and the other after.
	for word, damage := range map[string]func(*specs.Spec){
		"/no/such/source": func(spec *specs.Spec) {
			spec.Mounts = append(spec.Mounts, specs.Mount{Destination: "/x", Source: "/no/such/source", Options: []string{"bind"}})
		},
		"/no/such/program": func(spec *specs.Spec) { spec.Process.Args = []string{"/no/such/program"} },
	} {
		err := runc.Bundle(refused(memory("8Gi"))).Edit(damage).Create()
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("create gave %v, want an error about %s", err, word)
		}
		node.AwaitEmpty()
	}
}
