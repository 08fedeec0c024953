package e2e

import (
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestServiceKeepsItsRoomOverDockerRestartThoughAJobWaits(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := lab.StartNode(t, "t4")
		docker := node.Docker(version)
		startService(t, docker, serving, "--restart=on-failure", "--stop-timeout=0")
		lab.Start(t, node.Exec(lab.Request{"memory": "10Gi", "wait": "forever"}, "sleep", "inf"))
		lab.Await(t, "the job to wait", func() bool { return len(node.Status().Queue) == 1 })

		lab.Output(t, docker.Command("restart", "service"))
		checkContainerCap(t, probe.Start(t, docker.Exec("service", lab.ProbePath)), 10*GiB)
		if queue := node.Status().Queue; len(queue) != 1 {
			t.Errorf("the queue is %+v, want the job", queue)
		}
		lab.Output(t, docker.Command("stop", "service"))
		lab.Await(t, "the job to start", func() bool { return len(node.Status().Queue) == 0 })
	})
}

func TestServiceThatHasLostItsRoomDoesNotHoldUpDockersStart(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := lab.NewNode(t, "t4")
		node.Configure("[defaults]\nwait = \"forever\"\n")
		node.StartDaemon()
		docker := node.Docker(version)

		// Its first start waits like any other.
		job := probe.Start(t, node.Exec(memory("10Gi"))).Context(0)
		service := lab.Container{Name: "service", Request: memory("10Gi"), Args: serving, Flags: []string{"--restart=always", "--stop-timeout=0"}}
		lab.Start(t, docker.Command(append([]string{"run", "--detach"}, docker.Args(service)...)...))
		lab.Await(t, "the service to wait", func() bool { return len(node.Status().Queue) == 1 })
		job.Close()
		lab.Await(t, "the service to run", func() bool { return inspect(t, docker, ".State.Running") == "true" })

		// With "always", dockerd starts even a stopped container when it starts itself.
		lab.Output(t, docker.Command("stop", "service"))
		docker.Daemon.Stop(syscall.SIGTERM)
		job = probe.Start(t, node.Exec(memory("10Gi"))).Context(0)
		docker.Start()
		answer := lab.Start(t, docker.Command("ps"))
		lab.Await(t, "dockerd to answer", func() bool {
			if len(node.Status().Queue) > 0 {
				job.Close()
				t.Fatal("the service is in the queue, and dockerd waits with it")
			}
			return answer.Exited()
		})
		lab.CheckHas(t, inspect(t, docker, ".State.Error"), "only at its first start", "docker start", "10Gi")
		job.Close()
		node.AwaitEmpty()
		lab.Output(t, docker.Command("start", "service"))
	})
}
