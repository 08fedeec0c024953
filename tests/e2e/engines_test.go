package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestContainerGetsACappedSlice(t *testing.T) {
	lab.Slow(t)
	onEach(t, lab.Engines, func(t *testing.T, name string) {
		node := lab.StartNode(t, "rtx2080ti")
		engine := node.Engine(name)
		tenant := probe.Start(t, engine.Run(lab.Container{Name: "tenant", Request: memory("4Gi")}))
		neighbour := probe.Start(t, engine.Run(lab.Container{Request: memory("6Gi")}))
		checkContainerCap(t, tenant, 4*GiB)
		checkContainerCap(t, neighbour, 6*GiB)

		// The engine's `exec` gets the same cap, not one of its own.
		checkOneCap(t, tenant, probe.Start(t, engine.Exec("tenant", lab.ProbePath)))

		tenant.Fill()
		tenant.Refused(256 * MiB)
		neighbour.Alloc(5 * GiB)
		if booked := node.AwaitShares(2).GPUs[0].Booked; booked != 10*GiB {
			t.Errorf("%v is booked, want 10Gi", booked)
		}

		tenant.Close()
		node.AwaitShares(1)
		neighbour.Alloc(256 * MiB)
		if status := neighbour.Close(); status != 0 {
			t.Errorf("the neighbour ended with status %d", status)
		}
		node.AwaitEmpty()
	})
}

func TestNvidiaSMIShowsTheCap(t *testing.T) {
	lab.Slow(t)
	onEach(t, lab.Engines, func(t *testing.T, name string) {
		node := lab.StartNode(t, "rtx2080ti", func(c *simgpu.Config) { c.NvidiaSMI = lab.NvidiaSMI(t) })
		table := lab.Output(t, node.Engine(name).Run(lab.Container{
			Request: memory("4Gi"),
			Args:    []string{"sh", "-c", "nvidia-smi && nvidia-smi --query-gpu=name,memory.total --format=csv"},
		}))
		for _, want := range []string{"/  4096MiB", "RTX 2080 Ti, 4096 MiB"} {
			if !strings.Contains(table, want) {
				t.Errorf("nvidia-smi does not show %q:\n%s", want, table)
			}
		}
	})
}

func TestPythonClientsAreHeldToTheCap(t *testing.T) {
	lab.Slow(t)
	onEach(t, lab.Engines, func(t *testing.T, name string) {
		mounts := map[string]string{"/python": lab.Tool(t, "python"), "/testdata": lab.Source("tests/e2e/testdata")}
		engine := lab.StartNode(t, "rtx2080ti").Engine(name)
		for _, client := range []string{"cuda-bindings", "numba"} {
			type report struct {
				Total, NVML  uint64
				Below, Above bool
			}
			var got report
			lab.Check(t, json.Unmarshal([]byte(lab.Output(t, engine.Run(lab.Container{
				Request: memory("4Gi"), Mounts: mounts,
				Args: []string{"/python/bin/python", "/testdata/clients.py", client},
			}))), &got))
			if want := (report{Total: 4 * GiB, NVML: 4 * GiB, Below: true}); got != want {
				t.Errorf("%s: got %+v, want %+v", client, got, want)
			}
		}
	})
}

func TestContainerStatusReachesTheUser(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"docker-26", "containerd-2"}, func(t *testing.T, name string) {
		node := lab.StartNode(t, "t4")
		run := node.Engine(name).Run(lab.Container{Request: memory("1Gi"), Args: []string{lab.ProbePath, "context 0", "exit 7"}})
		if status := lab.Start(t, run).Wait(); status != 7 {
			t.Errorf("the status is %d, want 7", status)
		}
		node.AwaitEmpty()
	})
}

func TestRestartedContainerGetsItsShareAgain(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	docker := node.Docker("26")
	// Two of these would not fit.
	args := docker.Args(lab.Container{Name: "service", Request: memory("8Gi"), Args: []string{lab.ProbePath, "context 0", "wait"}})
	lab.Output(t, docker.Command(append([]string{"run", "--detach"}, args...)...))
	lab.Output(t, docker.Command("restart", "--time=0", "service"))
	checkContainerCap(t, probe.Start(t, docker.Exec("service", lab.ProbePath)), 8*GiB)
	node.AwaitShares(1)
	lab.Output(t, docker.Command("rm", "--force", "service"))
	node.AwaitEmpty()
}
