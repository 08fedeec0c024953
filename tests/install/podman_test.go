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
