package e2e

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// startService starts a container named "service", beside which no other of its size fits on a t4.
func startService(t *testing.T, docker *lab.Docker, args []string, flags ...string) {
	t.Helper()
	lab.Output(t, docker.Command(append([]string{"run", "--detach"},
		docker.Args(lab.Container{Name: "service", Request: memory("10Gi"), Args: args, Flags: flags})...)...))
}

var serving = []string{lab.ProbePath, "context 0", "wait"}

func inspect(t *testing.T, docker *lab.Docker, field string) string {
	t.Helper()
	return lab.Output(t, docker.Command("inspect", "--format={{"+field+"}}", "service"))
}

func TestCrashedServiceGetsItsRoomBackThoughOthersWantIt(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := lab.StartNode(t, "t4")
		docker := node.Docker(version)
		startService(t, docker, serving, "--restart=always")
		rival := node.Runc()
		// Docker waits twice as long before each restart.
		for range 4 {
			crashed := inspect(t, docker, ".State.Pid")
			pid, err := strconv.Atoi(crashed)
			lab.Check(t, err)
			lab.Check(t, syscall.Kill(pid, syscall.SIGKILL))
			lab.Await(t, "the service to come back", func() bool {
				lab.Fails(t, rival.Run(refused(memory("10Gi"))), "10Gi")
				now := inspect(t, docker, ".State.Pid")
				return now != crashed && now != "0"
			})
		}
		checkContainerCap(t, probe.Start(t, docker.Exec("service", lab.ProbePath)), 10*GiB)
		node.AwaitShares(1)
	})
}

func TestRoomIsFreedAsSoonAsDockerGivesAServiceUp(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := lab.StartNode(t, "t4")
		docker := node.Docker(version)
		for _, c := range []struct {
			flags     string
			args, end []string
		}{
			{"--restart=always", serving, []string{"stop", "--time=0"}},
			{"--restart=always --stop-signal=QUIT", serving, []string{"stop", "--time=0"}},
			{"--restart=unless-stopped", serving, []string{"rm", "--force"}},
			{"--restart=always", []string{"false"}, []string{"stop", "--time=0"}}, // mostly between two restarts
			{"--restart=on-failure", []string{"true"}, []string{"wait"}},
			{"--restart=on-failure:1", []string{"false"}, []string{"wait"}},
		} {
			startService(t, docker, c.args, strings.Fields(c.flags)...)
			lab.Output(t, docker.Command(append(c.end, "service")...))
			ended := time.Now()
			node.AwaitEmpty()
			if took := time.Since(ended); took > layout.RestartGrace/2 {
				t.Fatalf("%s, then %s: the room stayed booked for %v", c.flags, c.end[0], took)
			}
			_ = docker.Command("rm", "--force", "service").Run() // the next start fails if this did
		}
	})
}

func TestServiceComesBackAfterABootInTheWrongOrder(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4")
	docker := node.Docker("26")
	startService(t, docker, serving, "--restart=always", "--stop-timeout=0")
	id := inspect(t, docker, ".Id")
	docker.Daemon.Stop(syscall.SIGTERM)
	node.StopDaemon()
	node.Sim.Tune(func(k *simgpu.Knobs) { k.DriverUnloaded = true })

	// First dockerd, then our daemon, then the driver; each later than a user's `docker run` would wait.
	docker.Start()
	var since time.Time
	lab.Await(t, "the wrapper to have waited", func() bool {
		waiting := false
		for _, pid := range lab.Running("gpu-shared-runtime") {
			line, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), "cmdline"))
			waiting = waiting || strings.Contains(string(line), id)
		}
		if !waiting || since.IsZero() {
			since = time.Now()
		}
		return time.Since(since) > 6*time.Second
	})
	node.StartDaemon()
	if _, err := client.New(node.StateDir()).Status(t.Context()); client.CodeOf(err) != client.CodeNotReady {
		t.Fatalf("with no driver the daemon answered %v", err)
	}
	since = time.Now()
	lab.Await(t, "the wrapper to have asked again", func() bool { return time.Since(since) > time.Second })
	node.Sim.Tune(func(k *simgpu.Knobs) { k.DriverUnloaded = false })

	checkContainerCap(t, probe.Start(t, docker.Exec("service", lab.ProbePath)), 10*GiB)
}
