package users

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestThreeUsersHaveQuotasTakeTurnsAndStopOnlyTheirOwn(t *testing.T) {
	t.Parallel()
	// The config is that of the admin's page.
	config := regexp.MustCompile("(?s)```toml\n(.*?)```").FindStringSubmatch(lab.ReadFile(t, lab.Source("docs/shared-server.md")))[1]
	s := startServer(t, "t4,t4", config)

	// Alice may have 24Gi, and the others 12Gi.
	lab.Fails(t, s.exec("bob", "memory=13Gi wait=forever", "true"), "over a quota by itself", `"bob"`, "12Gi")
	for i := range 5 {
		s.submit("alice", fmt.Sprint("a", i), "memory=6Gi")
	}
	s.submit("bob", "b0", "memory=6Gi")
	s.submit("bob", "b1", "memory=6Gi")
	s.submit("bob", "b2", "memory=6Gi")
	carol := s.submit("carol", "c0", "memory=6Gi")
	s.await("a0 a1 a2 a3 | b0 c0 b1 b2 a4")
	lab.AwaitHas(t, carol.Stderr, `"c0" is number 2 of 5 in the queue, and waits for 6Gi to be free`)

	lab.Fails(t, lab.As("bob", s.CLI("stop", "a0")), "not yours")
	lab.Fails(t, lab.As("alice", s.CLI("stop", "c0")), "not yours")
	lab.Fails(t, lab.As("mallory", s.CLI("stop", "a0")), "not yours")
	lab.Output(t, lab.As("alice", s.CLI("stop", "a0")))
	s.await("a1 a2 a3 b0 | c0 b1 b2 a4")
	lab.Output(t, s.CLI("stop", "a1"))
	s.await("a2 a3 b0 c0 | b1 a4 b2")
	lab.Output(t, lab.As("carol", s.CLI("stop", "c0")))
	checkEnds(t, carol, 128+int(syscall.SIGTERM), `user "carol" is stopping`)
	s.await("a2 a3 b0 b1 | a4 b2")
	lab.Output(t, lab.As("alice", s.CLI("stop", "a4", "a2")))

	// There is room now, but Bob is at his quota. It covers his containers too.
	if status := s.await("a3 b0 b1 | b2"); status.Queue[0].Reason != client.WaitQuota {
		t.Errorf("the queue is %+v", status.Queue)
	}
	runc := s.Runc()
	lab.Fails(t, runc.Run(lab.Container{Request: lab.Request{"memory": "1Gi", "user": "bob", "wait": "0"}}), "quota")
	lab.Fails(t, lab.As("bob", s.CLI("set", "b0", "--memory", "7Gi")), "quota of 12Gi")
	container := probe.Start(t, runc.Run(lab.Container{Request: lab.Request{"memory": "1Gi", "user": "Carol", "name": "nb"}}))
	shown := lab.Output(t, lab.As("mallory", s.CLI("status"))) + "\n" + lab.Output(t, s.CLI("top", "--interval=100ms"))
	for _, line := range []string{`nb +carol `, `bob +12Gi / 12Gi .* 1$`, `1 +\w+ +b2 +bob +6Gi .* quota$`} {
		if len(regexp.MustCompile("(?m)"+line).FindAllString(shown, -1)) != 2 {
			t.Errorf("status and top do not both have %s:\n%s", line, shown)
		}
	}
	lab.Fails(t, lab.As("bob", s.CLI("stop", "nb")), "not yours")
	// As a container's first process, the probe is deaf to SIGTERM.
	lab.CheckHas(t, lab.Output(t, lab.As("carol", s.CLI("stop", "nb"))), "was killed")
	checkEnds(t, container.Process, 128+int(syscall.SIGKILL))
	if stops := s.Events(client.EventStop); len(stops) != 5 || stops[1].User != "alice" || !strings.Contains(stops[1].Message, `user "root"`) {
		t.Errorf("the events are %+v", stops)
	}
}

func TestNobodyPosesAsAnotherUser(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "[max]\npriority = \"normal\"")
	checkEnds(t, lab.Start(t, s.exec("alice", "memory=1Gi user=bob", "true")), 125, "only root")
	checkEnds(t, lab.Start(t, s.exec("root", "memory=1Gi user=alcie", "true")), 125, `"alcie"`, "no such user")
	checkEnds(t, lab.Start(t, s.exec("alice", "memory=1Gi priority=high", "true")), 125, "max.priority")
	lab.Fails(t, s.Runc().Run(lab.Container{Request: lab.Request{"memory": "1Gi", "user": "bob", "priority": "high"}}), "max.priority")
	s.submit("alice", "own", "memory=1Gi user=alice")
	s.submit("root", "lent", "memory=1Gi user=bob priority=high")
	lab.Fails(t, lab.As("alice", s.CLI("set", "own", "--priority", "high")), "max.priority")
	lab.CheckHas(t, lab.Output(t, lab.As("alice", s.CLI("set", "own", "--priority", "low"))), "priority low")
	if shares := s.await("own lent |").Shares; shares[0].User != "alice" || shares[1].User != "bob" {
		t.Errorf("the shares are %+v", shares)
	}
}

func TestOutsidersAreShownAndReportedOrKilled(t *testing.T) {
	t.Parallel()
	for action, message := range map[string]string{"ignore": "", "report": "found pid", "kill": "killed pid"} {
		t.Run(action, func(t *testing.T) {
			t.Parallel()
			s := startServer(t, "t4", fmt.Sprintf("[outsiders]\naction = %q\nallow = [\"carol\"]", action))
			outside := func(user string) *probe.Probe {
				return probe.Start(t, lab.As(user, s.Command(lab.Built(t, "test/probe")))).Context(0)
			}
			tenant, allowed := probe.Start(t, s.exec("alice", "memory=1Gi")).Context(0), outside("carol")
			if !slices.ContainsFunc(s.Status().GPUs[0].Outsiders, func(p client.Process) bool { return p.User == "carol" }) {
				t.Errorf("status does not name the user")
			}
			stranger := probe.Start(t, lab.As("mallory", s.Command(lab.Built(t, "test/probe"))))
			_, _ = stranger.Do("context 0")
			if action != "ignore" {
				lab.Await(t, "an event", func() bool { return len(s.Events(client.EventOutsider)) > 0 })
			}
			if action == "kill" {
				checkEnds(t, stranger.Process, 128+int(syscall.SIGKILL), "no share", "gpu-shared exec")
			} else {
				stranger.Alloc(GiB)
			}
			tenant.Alloc(MiB)
			allowed.Alloc(MiB)
			events := s.Events(client.EventOutsider)
			if len(events) != min(len(message), 1) || message != "" && (events[0].User != "mallory" || !strings.HasPrefix(events[0].Message, message)) {
				t.Errorf("the events are %+v", events)
			}
		})
	}
}

func TestDoctorFindsDefaultsPastTheMaximumAndUnknownUsers(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "[defaults]\nmemory = \"9Gi\"\n[max]\nmemory = \"50%\"\n[quota.user.alcie]\nshares = 1\n[quota.user.bob]\nshares = 1")
	doctor := lab.Start(t, s.CLI("doctor"))
	doctor.Wait()
	lab.CheckHas(t, doctor.Stdout(), "defaults.memory is more than [max] allows", `"alcie"`)
	if strings.Contains(doctor.Stdout(), `"bob"`) {
		t.Errorf("doctor doubts a real user:\n%s", doctor.Stdout())
	}
}
