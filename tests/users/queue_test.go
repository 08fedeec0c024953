package users

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestTwentyJobsOfFiveGiAllRunOnOneCardThoughTheDaemonIsKilled(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	const sweep = `seq 20 | xargs -P 20 -I{} gpu-shared exec --memory 5Gi --wait forever --name job{} -- "$0" "context 0" fill "spin 100000000"`
	jobs := lab.Start(t, lab.As("alice", withEnv(s.Command("sh", "-c", sweep, lab.Built(t, "test/probe")), s.Program(""))))
	for _, done := range []int{4, 10} {
		lab.Await(t, "some jobs", func() bool { return len(s.History()) >= done || jobs.Exited() })
		s.KillDaemon()
		s.StartDaemon()
	}
	checkEnds(t, jobs, 0, "in the queue")
	if out := jobs.Stdout(); strings.Count(out, "ok") != 3*20 || strings.Contains(out, "error") {
		t.Errorf("the jobs wrote\n%s", out)
	}
	s.await("|")
	names := map[string]bool{}
	for _, r := range s.History() {
		names[r.Name] = true
	}
	if len(names) != 20 {
		t.Errorf("the history has %v", names)
	}
}

func TestRoomIsHandedOnOnlyOnceTheDriverHasItBack(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	s.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 1e9 })
	first := probe.Start(t, s.exec("alice", "memory=12Gi name=first")).Context(0)
	first.Fill()
	second := probe.Launch(t, s.exec("bob", "memory=12Gi wait=1h name=second"))
	s.await("first | second")
	first.Close()
	second.Context(0).Alloc(11 * GiB)
}

func TestQueueKeepsItsOrderOverARestartAndLetsGoOfCallersThatLeave(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	holder := s.submit("alice", "holder", "memory=8Gi")
	large := s.submit("alice", "large", "memory=15Gi")
	interrupted, killed := s.submit("alice", "interrupted", "memory=4Gi"), s.submit("alice", "killed", "memory=4Gi")
	cancelled, small := s.submit("alice", "cancelled", "memory=4Gi"), s.submit("alice", "small", "memory=4Gi")
	s.await("holder | large interrupted killed cancelled small")
	lab.AwaitHas(t, small.Stderr, "number 5 of 5", "the requests before it")
	checkEnds(t, lab.Start(t, s.exec("alice", "memory=4Gi", "true")), 125, "kept for a request that waits")
	checkEnds(t, lab.Start(t, s.exec("alice", "memory=4Gi wait=0", "true")), 75, "kept for a request that waits")
	checkEnds(t, lab.Start(t, s.exec("alice", "memory=9Gi wait=300ms", "true")), 75, "gave up after waiting 300ms")
	checkEnds(t, lab.Start(t, s.exec("alice", "memory=17Gi wait=forever", "true")), 125, "no GPU has 17Gi")
	lab.Fails(t, s.exec("alice", "memory=1Gi wait=30", "true"), "--wait", "30m")
	lab.Fails(t, s.CLI("set", "holder", "--memory", "9Gi"), "kept for a request")

	interrupted.Stop(syscall.SIGTERM)
	lab.CheckHas(t, lab.Output(t, lab.As("alice", s.CLI("stop", "cancelled"))), "left the queue")
	checkEnds(t, cancelled, 125, "out of the queue")
	s.await("holder | large killed small")

	for _, stop := range []func(){s.StopDaemon, s.KillDaemon} {
		// The first in the queue is the last to call again.
		large.Signal(syscall.SIGSTOP)
		stop()
		killed.Stop(syscall.SIGKILL)
		s.StartDaemon()
		s.await("holder | large small")
		large.Signal(syscall.SIGCONT)
	}
	lab.AwaitHas(t, small.Stderr, "keeps its place")
	holder.Stop(syscall.SIGTERM)
	s.await("large | small")
	large.Stop(syscall.SIGTERM)
	s.await("small |")
}

func TestQueueRefusesAtOncePastItsLimit(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	s := startServer(t, "t4", "")
	s.submit("alice", "holder", "memory=100%")
	fill(t, s, 2048, "8Gi")
	checkEnds(t, lab.Start(t, s.exec("bob", "memory=1Gi wait=forever", "true")), 125, "the queue is full", "2048")
}

// fill puts requests for containers of the users in the queue, until the test ends.
func fill(t testing.TB, s server, count int, size string) {
	for i := range count {
		ask := client.Ask{Owner: share.Owner{Kind: share.KindContainer, ID: fmt.Sprint("waiter", i)}}
		for key, value := range map[string]string{"memory": size, "wait": "forever", "devices": "0", "user": []string{"alice", "bob", "carol"}[i%3]} {
			lab.Check(t, ask.Request.Set(key, value))
		}
		daemon, queued := client.New(s.StateDir()), make(chan error, 2)
		daemon.OnWait = func(string) { daemon.OnWait = nil; queued <- nil }
		go func() {
			_, err := daemon.Grant(t.Context(), ask)
			queued <- fmt.Errorf("it did not wait: %w", err)
		}()
		lab.Check(t, <-queued)
	}
}

func TestContainersWaitInTheQueue(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	for _, name := range []string{"docker-20.10", "docker-26", "containerd-2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := startServer(t, "t4", "")
			engine, holder := s.Engine(name), s.submit("alice", "holder", "memory=12Gi")
			run := func(name, wait string) *probe.Probe {
				return probe.Launch(t, engine.Run(lab.Container{Request: lab.Request{"memory": "8Gi", "wait": wait, "name": name, "user": "bob"}}))
			}
			patient := run("patient", "forever")
			s.await("holder | patient")
			if hasty := run("hasty", "1s"); hasty.Wait() == 0 {
				t.Errorf("it ran with no room")
			} else {
				lab.CheckHas(t, hasty.Stderr(), "gave up after waiting 1s")
			}
			cancelled := run("cancelled", "forever")
			s.await("holder | patient cancelled")
			lab.Output(t, lab.As("bob", s.CLI("stop", "cancelled")))
			cancelled.Wait()
			lab.CheckHas(t, cancelled.Stderr(), "out of the queue")
			s.KillDaemon()
			s.StartDaemon()
			holder.Stop(syscall.SIGTERM)
			patient.Context(0).Alloc(7 * GiB)
			patient.Close()
			s.await("|")
			if r := s.History("--user", "bob"); len(r) != 1 || r[0].WaitSeconds < 1 || r[0].Command != lab.ProbePath ||
				strings.HasPrefix(name, "docker") && !strings.HasPrefix(r[0].Image, "localhost/image") {
				t.Errorf("the history is %+v", r)
			}
		})
	}
}
