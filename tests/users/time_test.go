package users

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestTimeLimitWarnsAndEndsAShareThoughTheDaemonIsKilled(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	job := s.submit("alice", "job", "memory=1Gi time-limit=4s")
	deaf := lab.Start(t, s.exec("bob", "memory=1Gi time-limit=1s name=deaf", "sh", "-c", "trap '' TERM; sleep 1000"))
	lab.AwaitHas(t, deaf.Stderr, "has reached its time-limit of 1s")
	s.KillDaemon()
	s.StartDaemon()
	container := lab.Start(t, s.Runc().Run(lab.Container{Request: lab.Keys("memory=1Gi time-limit=3s name=container"), Args: []string{"sleep", "1000"}}))
	checkEnds(t, job, 124, "has reached its time-limit of 4s")
	checkEnds(t, deaf, 124)
	checkEnds(t, container, 137, "reaches its time-limit of 3s in", "has reached")
	s.await("|")
	for _, r := range s.History() {
		if r.End != history.TimeLimit || r.Name == "job" && (r.Seconds < 4 || *r.ExitStatus != 124) {
			t.Errorf("the history has %+v", r)
		}
	}
	if got := s.Events(client.EventTimeLimit); len(got) != 3 || len(s.History()) != 3 {
		t.Errorf("the events are %+v", got)
	}
}

func TestTimeLimitHoldsWithNoDaemon(t *testing.T) {
	t.Parallel()
	job := lab.Start(t, lab.NewNode(t, "t4").Exec(lab.Keys("memory=1Gi time-limit=1s"), "sleep", "1000"))
	checkEnds(t, job, 124, "has reached its time-limit")
}

func TestParkedTimeDoesNotCount(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", lab.ParkingConfig)
	s.Sim.Tune((*simgpu.Knobs).SetFastCheckpoints)
	p := probe.Start(t, s.exec("alice", "memory=2Gi park-after=1s time-limit=1h name=nb")).Hold(GiB)
	lab.Output(t, s.CLI("park", "nb"))
	limit := (time.Hour - time.Duration(*s.Share("nb").SecondsLeft)*time.Second + time.Second).String()
	lab.Output(t, s.CLI("set", "nb", "--time-limit", limit))
	left := *s.Share("nb").SecondsLeft
	time.Sleep(3 * time.Second)
	if now := s.Share("nb"); now.State != client.StateParked || *now.SecondsLeft < left-0.01 {
		t.Fatalf("it is %s, with %v s left of %v", now.State, *now.SecondsLeft, left)
	}
	lab.Output(t, s.CLI("resume", "nb"))
	checkEnds(t, p.Process, 124)
}

func TestShortJobStartsInKeptRoomAndCannotOutstayIt(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "[max]\ntime-limit = \"1d\"\n[max.user.carol]\ntime-limit = \"none\"\n")
	holder := s.submit("alice", "holder", "memory=8Gi time-limit=2h")
	large := s.submit("bob", "large", "memory=15Gi")
	s.submit("alice", "long", "memory=4Gi time-limit=3h")
	short := s.submit("alice", "short", "memory=4Gi time-limit=1h")
	status := s.await("holder short | large long")
	if left := time.Until(status.Queue[0].LatestStart); left < 110*time.Minute || left > 125*time.Minute || status.Queue[0].Request.TimeLimit != 24*time.Hour {
		t.Errorf("the first in the queue is %+v", status.Queue[0])
	}
	lab.CheckHas(t, large.Stderr(), "time limits will have made room in 2h")
	lab.CheckHas(t, lab.Output(t, s.CLI("status")), "LATEST START", "in 2h", "TIME LEFT")

	set := func(user string, args ...string) *lab.Process {
		return lab.Start(t, lab.As(user, s.CLI(append([]string{"set"}, args...)...)))
	}
	checkEnds(t, set("alice", "short", "--time-limit", "3h"), 1, "counts on")
	checkEnds(t, set("alice", "short", "--time-limit", "90 M"), 0)
	checkEnds(t, set("alice", "long", "--time-limit", "2d"), 1, "max.time-limit")
	checkEnds(t, set("alice", "long", "--time-limit", "90"), 1, "90m", "2d")
	checkEnds(t, lab.Start(t, s.exec("bob", "memory=1Gi time-limit=none", "true")), 125, "allows its user 1d")
	time.Sleep(time.Second)
	checkEnds(t, set("alice", "short", "--time-limit", "1s"), 1, "counts from the start")
	checkEnds(t, set("alice", "short", "--time-limit", "1s", "--force"), 0)
	checkEnds(t, short, 124)
	holder.Stop(syscall.SIGTERM)
	s.await("large | long")
	if out := lab.Output(t, s.exec("carol", "memory=64Mi wait=0 priority=high time-limit=30d", "echo", "ran")); !strings.Contains(out, "ran") {
		t.Errorf("carol's job wrote %q", out)
	}
}
