package e2e

import (
	"strings"
	"syscall"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

// checkEvent checks that a container has exactly one event of a kind, with these words.
func checkEvent(t *testing.T, node *lab.Node, kind client.EventKind, container string, words ...string) {
	t.Helper()
	var messages []string
	for _, event := range node.Events(kind) {
		if event.Owner.Name == container || event.Owner.ID == container {
			messages = append(messages, event.Message)
		}
	}
	if len(messages) != 1 {
		t.Fatalf("%s has the %s events %q, want one", container, kind, messages)
	}
	lab.CheckHas(t, messages[0], words...)
}

func TestEachRefusalIsOneEvent(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"docker-26", "containerd-2"}, func(t *testing.T, name string) {
		node := lab.StartNode(t, "t4")
		engine := node.Engine(name)
		for container, size := range map[string]string{"by-the-runtime": "4096", "by-the-daemon": "99Gi"} {
			lab.Fails(t, engine.Run(lab.Container{Name: container, Request: memory(size)}), size)
			checkEvent(t, node, client.EventRefused, container, size)
		}
	})
}

func TestRefusalByAHookIsAnEvent(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	for container, args := range map[string][]string{"checked": {"check"}, "prestarted": {"prestart"}, "bound": {"bind", "none"}} {
		bundle := runc.Bundle(lab.Container{Name: container, Request: memory("1Gi")}).Edit(func(spec *specs.Spec) {
			spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{
				Path: node.Program("gpu-shared-hook"), Args: append([]string{"hook"}, args...), Env: []string{"GPU_SHARED_STATE_DIR=" + node.StateDir()},
			}}}
		})
		lab.Fails(t, runc.Plain("run", "--bundle", bundle.Dir, container), "gpu-shared:")
		checkEvent(t, node, client.EventRefused, container)
	}
}

func TestRefusalDoesNotHangOnAStoppedDaemon(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	node.Daemon.Signal(syscall.SIGSTOP)
	defer node.Daemon.Signal(syscall.SIGCONT)
	lab.Fails(t, node.Runc().Run(refused(memory("4096"))), "unit")
}

func TestWhatMayNotWorkGivesAWarningAndAnEvent(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4")
	docker := node.Docker("26")
	for name, c := range map[string]struct {
		container lab.Container
		words     string
	}{
		"newer":    {refused(memory("1Gi"), "NVIDIA_REQUIRE_CUDA=cuda>=14.1 brand=tesla,driver>=535,driver<536"), "14.1 13.2"},
		"older":    {refused(memory("1Gi"), "NVIDIA_REQUIRE_CUDA=cuda>=12.9"), ""},
		"labelled": {lab.Container{Args: []string{"true"}, Flags: []string{"--label=gpu-shared.io/memory=1Gi"}}, "gpu-shared.io/memory GPU_SHARED_MEMORY"},
	} {
		c.container.Name = name
		p := lab.Start(t, docker.Run(c.container))
		if status := p.Wait(); status != 0 || c.words == "" && p.Stderr() != "" {
			t.Errorf("%s ended with status %d, and wrote %q", name, status, p.Stderr())
		}
		if c.words != "" {
			lab.CheckHas(t, p.Stderr(), strings.Fields(c.words)...)
			checkEvent(t, node, client.EventWarning, name, strings.Fields(c.words)...)
		}
	}
}
