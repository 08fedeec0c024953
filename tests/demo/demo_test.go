package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// start starts the demo, and checks when the test ends that nothing of it is left.
func start(t *testing.T) *lab.Process {
	lab.Slow(t)
	lab.NeedRoot(t)
	lab.Tool(t, "docker-26")
	tmp := t.TempDir()
	cmd := exec.Command(lab.Built(t, "test/demo"))
	cmd.Env = append(os.Environ(), "TMPDIR="+tmp)
	t.Cleanup(func() {
		cgroup := fmt.Sprint("gpu-shared-lab-", cmd.Process.Pid)
		// Other tests' cgroups come and go under find, so its status tells nothing. A cgroup that
		// holds a process cannot be removed, so none is left of those either.
		if left, _ := exec.Command("find", "/sys/fs/cgroup", "-name", cgroup).Output(); len(left) > 0 {
			t.Errorf("cgroups are left:\n%s", left)
		}
		if left, err := os.ReadDir(tmp); err != nil || len(left) > 0 {
			t.Errorf("files are left: %v, %v", left, err)
		}
		if strings.Contains(lab.ReadFile(t, "/proc/self/mountinfo"), "/run/lab") {
			t.Error("mounts are left")
		}
	})
	return lab.Start(t, cmd)
}

func TestDemoShowsTwoCapsAndLeavesNothing(t *testing.T) {
	demo := start(t)
	if status := demo.Wait(); status != 0 {
		t.Fatalf("the status is %d:\n%s", status, demo.Stdout())
	}
	for _, want := range []string{"Using a ", "2048 MiB by CUDA", "3072 MiB by NVML", "CUDA_ERROR_OUT_OF_MEMORY", "$ gpu-shared status"} {
		if !strings.Contains(demo.Stdout(), want) {
			t.Errorf("the demo does not show %q:\n%s", want, demo.Stdout())
		}
	}
}

func TestInterruptedDemoLeavesNothing(t *testing.T) {
	demo := start(t)
	lab.Await(t, "a running container", func() bool { return strings.Contains(demo.Stdout(), "greedy:") || demo.Exited() })
	demo.Stop(syscall.SIGINT)
}
