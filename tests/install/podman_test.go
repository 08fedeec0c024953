package install

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestPodmanRunsACappedContainerByTheWrapper(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.StartNode(t, "t4")
	podman := node.Podman()
	wrapped := lab.Container{Request: memory("2Gi"), Flags: []string{"--runtime", "gpu-shared"}}
	lab.Fails(t, podman.Run(wrapped), "gpu-shared")

	lab.Output(t, node.CLI("setup", "podman"))
	p := probe.Start(t, podman.Run(wrapped))
	checkCap(t, p, 2*GiB)
	p.Close()
	node.AwaitEmpty()
	wrapped.Request = memory("99Gi")
	lab.Fails(t, podman.Run(wrapped), "99Gi")

	lab.Output(t, node.CLI("setup", "podman", "--default-runtime"))
	p = probe.Start(t, podman.Run(lab.Container{Env: memory("3Gi").Variables()}))
	checkCap(t, p, 3*GiB)
	p.Close()

	lab.Output(t, node.CLI("setup", "--undo"))
	checkContent(t, "after the undo", "/etc/containers/containers.conf.d/99-gpu-shared.conf", missing)
	lab.Output(t, podman.Run(lab.Container{Args: []string{"true"}}))
}

func TestPodmanRunsACappedContainerByTheHookAlone(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.StartNode(t, "t4")
	podman := node.Podman()
	hooks := lab.TempDir(t)
	put(t, filepath.Join(hooks, "gpu-shared.json"),
		strings.ReplaceAll(lab.ReadFile(t, lab.Source("packaging/podman/gpu-shared.json")), "@PREFIX@/bin", node.Program("")))
	run := func(c lab.Container) *probe.Probe {
		c.Flags = append(c.Flags, "--hooks-dir", hooks)
		return probe.Launch(t, podman.Run(c))
	}

	byAnnotation := run(lab.Container{Name: "first", Request: memory("2Gi")})
	checkCap(t, byAnnotation, 2*GiB)
	id := lab.Output(t, podman.Command("inspect", "--format={{.Id}}", "first"))
	if s := node.AwaitShares(1).Shares[0]; s.Owner.ID != id || !slices.Contains(s.Layers, client.LayerLibrary) {
		t.Errorf("container %s has the share %+v", id, s)
	}
	byVariable := run(lab.Container{Env: memory("3Gi").Variables()})
	checkCap(t, byVariable, 3*GiB)
	byAnnotation.Close()
	byVariable.Close()
	node.AwaitEmpty()

	crun := run(lab.Container{Request: memory("2Gi"), Flags: []string{"--runtime", "crun"}})
	checkCap(t, crun, 2*GiB)
	crun.Close()
	node.AwaitEmpty()

	refused := run(lab.Container{Request: memory("99Gi")})
	if refused.Close() == 0 {
		t.Errorf("a container ran with more than the card has")
	}
	lab.CheckHas(t, refused.Stderr(), "99Gi")

	// With the wrapper too, the card has room for that share only once.
	lab.Output(t, node.CLI("setup", "podman"))
	both := run(lab.Container{Request: memory("10Gi"), Flags: []string{"--runtime", "gpu-shared"}})
	checkCap(t, both, 10*GiB)
	both.Close()
	node.AwaitEmpty()

	node.StopDaemon()
	if plain := run(lab.Container{Args: []string{"true"}}); plain.Close() != 0 {
		t.Errorf("a container that asks for nothing needs the daemon")
	}
}

// Podman gives the runtime no PATH for any of these.
func TestPodmanPausesStopsKillsAndRemovesAContainer(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.StartNode(t, "t4")
	podman := node.Podman()
	lab.Output(t, node.CLI("setup", "podman", "--default-runtime"))
	do := func(state string, args ...string) {
		t.Helper()
		lab.Output(t, podman.Command(args...))
		lab.Await(t, "the container to be "+state, func() bool {
			return lab.Output(t, podman.Command("inspect", "--format={{.State.Status}}", "service")) == state
		})
	}
	service := lab.Container{Name: "service", Request: memory("2Gi"), Args: []string{lab.ProbePath, "context 0", "wait"}}
	do("running", append([]string{"run", "--detach", "--network=none"}, podman.Args(service)...)...)
	do("paused", "pause", "service")
	do("running", "unpause", "service")
	for _, end := range [][]string{{"stop", "--time=0", "service"}, {"kill", "service"}} {
		node.AwaitShares(1)
		do("exited", end...)
		node.AwaitEmpty()
		do("running", "start", "service")
	}
	checkCap(t, probe.Start(t, podman.Command("exec", "--interactive", "service", lab.ProbePath)), 2*GiB)
	lab.Output(t, podman.Command("rm", "--force", "--time=0", "service"))
	node.AwaitEmpty()
}

func TestEachContainerOfAPodmanPodHasItsOwnShare(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.StartNode(t, "t4")
	podman := node.Podman()
	lab.Output(t, node.CLI("setup", "podman", "--default-runtime"))
	args := podman.Args(lab.Container{})
	image := args[len(args)-2]
	lab.Output(t, podman.Command("pod", "create", "--name=pod", "--network=none", "--infra-image", image, "--infra-command", lab.ProbePath+" wait"))
	t.Cleanup(func() { lab.Output(t, podman.Command("pod", "rm", "--force", "--time=0", "pod")) })
	run := func(c lab.Container) *probe.Probe {
		return probe.Start(t, podman.Command(append([]string{"run", "--interactive", "--pod=pod"}, podman.Args(c)...)...))
	}
	checkCap(t, run(lab.Container{Request: memory("2Gi")}), 2*GiB)
	checkCap(t, run(lab.Container{Env: memory("3Gi").Variables()}), 3*GiB)
	node.AwaitShares(2)
	lab.Output(t, podman.Command("pod", "stop", "--time=0", "pod"))
	node.AwaitEmpty()
}
