package users

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestCordonKeepsNewSharesOffACardAndThrowsNobodyOut(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", lab.ParkingConfig)
	s.Sim.Tune((*simgpu.Knobs).SetFastCheckpoints)
	sleeper := probe.Start(t, s.exec("alice", "memory=2Gi park-after=1s name=sleeper")).Hold(GiB)
	lab.Output(t, s.CLI("park", "sleeper"))
	growing := probe.Start(t, s.exec("alice", "memory=auto name=growing")).Context(0)
	holder := s.submit("alice", "holder", "memory=8Gi")
	s.submit("bob", "waiter", "memory=9Gi")

	lab.Fails(t, lab.As("alice", s.CLI("cordon", "0")), "only root")
	lab.Fails(t, s.CLI("cordon", "7"), "no GPU")
	lab.Output(t, s.CLI("cordon", "0", "--reason", "new fan\x1b[2J"))
	holder.Stop(syscall.SIGTERM)
	s.AwaitQueued("waiter", client.WaitCard)
	s.KillDaemon()
	s.StartDaemon()
	s.submit("bob", "later", "memory=1Gi")
	checkEnds(t, lab.Start(t, s.exec("bob", "memory=1Gi", "true")), 125, "cordoned", "new fan")
	checkEnds(t, lab.Start(t, s.exec("bob", "memory=auto", "true")), 125, "cordoned")
	sleeper.Later("check")()
	growing.Alloc(GiB)
	s.await("sleeper growing | waiter later")
	doctor, _ := s.CLI("doctor").Output() // other checks fail in the lab
	for _, shown := range []string{lab.Output(t, s.CLI("status")), lab.Output(t, s.CLI("events")), string(doctor)} {
		if lab.CheckHas(t, shown, "cordoned", "new fan"); strings.Contains(shown, "\x1b") {
			t.Errorf("the reason acts on the terminal in %q", shown)
		}
	}
	lab.CheckHas(t, lab.Output(t, s.CLI("uncordon", "0")), "takes new shares")
	lab.Await(t, "the waiters to start", func() bool { return len(s.Status().Queue) == 0 })
	s.KillDaemon()
	s.StartDaemon()
	if g := s.Status().GPUs[0]; g.Cordoned || g.Problem != "" {
		t.Errorf("after a restart the card is %+v", g)
	}
}

func TestSeveralCardsAreOfOneModelAndTheBestConnected(t *testing.T) {
	t.Parallel()
	s := startServer(t, "a100,a100,a100,t4,rtx2080ti", "")
	cards := s.Status().GPUs
	for keys, want := range map[string][]int{"gpus=2": {0, 2}, "devices=T4": {3}, "devices=2080ti": {4}, "devices=2080": {4}, "gpus=2 devices=1,3": {1, 3}} {
		p := s.submit("alice", "job", "memory=1Gi "+keys)
		var got []int
		for _, g := range s.Share("job").GPUs {
			got = append(got, slices.IndexFunc(cards, func(c client.GPUStatus) bool { return c.UUID == g.UUID }))
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s gets the cards %v", keys, got)
		}
		p.Stop(syscall.SIGTERM)
		s.await("|")
	}
	lab.Fails(t, s.exec("alice", "memory=1Gi devices=h100 wait=forever", "true"), `no GPU "h100"`, "3 x A100", "1 x Tesla T4")
	lab.Fails(t, s.exec("alice", "memory=1Gi gpus=4 wait=forever", "true"), "one model")

	lab.CheckHas(t, lab.Output(t, s.CLI("history", "--since", "7d")), "0,2 (A100", "1,3 (mixed)", "Totals of all 5 shares since", "RTX 2080 Ti", "(all)")
	if mixed := s.History()[slices.IndexFunc(s.History(), func(r history.Record) bool { return r.Model == history.Mixed })]; len(mixed.Cards) != 2 || mixed.Cards[1].Model != "Tesla T4" || mixed.Cards[1].ByteSeconds == 0 {
		t.Errorf("the history has %+v", mixed)
	}
	if got := s.History("--since", "2999-01-01", "--user", "alice"); len(got) != 0 {
		t.Errorf("the future has %+v", got)
	}
	lab.Fails(t, s.CLI("history", "--since", "7"), "2d", "2026-09-01")
}

func TestGroupsShareAQuotaAndPeopleHaveTheirOwnMaxima(t *testing.T) {
	t.Parallel()
	const config = "[max]\npriority = \"normal\"\nmemory = \"4Gi\"\n[max.user.carol]\npriority = \"high\"\n[max.group.vision]\nmemory = \"6Gi\"\n[quota.group.vision]\nmemory = "
	s := startServer(t, "t4,t4", config+`"8Gi"`)
	s.submit("alice", "a", "memory=6Gi")
	s.submit("bob", "b", "memory=4Gi")
	s.submit("carol", "c", "memory=4Gi priority=high")
	s.KillDaemon()
	s.StartDaemon()
	s.AwaitQueued("b", client.WaitQuota)
	s.await("a c | b")
	lab.Fails(t, s.exec("bob", "memory=3Gi", "true"), `group "vision" would have 9Gi`)
	lab.Fails(t, s.exec("bob", "memory=1Gi priority=high", "true"), "max.priority")
	lab.Fails(t, s.exec("carol", "memory=6Gi", "true"), "max.memory")
	lab.CheckHas(t, lab.Output(t, s.CLI("status")), "@vision", "6Gi / 8Gi")
	bare := probe.Start(t, s.exec("bob", "memory=auto")).Context(0)
	if got := bare.Fill(); got > 2*GiB {
		t.Errorf("an auto share got %d bytes", got)
	}
	bare.Close()

	s.Configure("[quota.group.vison]\nmemory = \"1Gi\"\n")
	s.Daemon.Signal(syscall.SIGHUP)
	lab.AwaitHas(t, func() string { return lab.Output(t, s.CLI("events")) }, "keeps its old config", "vison", "vision")
	s.Configure(config + `"10Gi"`)
	s.Daemon.Signal(syscall.SIGHUP)
	s.await("a c b |")
}

func TestDetachedJobsOutliveTheirTerminalAndASweepStopsAsOne(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	dir := lab.TempDir(t)
	lab.Check(t, os.Chmod(dir, 0o777))
	const script = `for i in 1 2 3 4 5 6 7 8; do gpu-shared exec --detach --name seed/$i --memory 5Gi --wait forever -- sh -c 'echo running; exec sleep 1000' || exit; done
		gpu-shared exec --detach --memory 1Ti -- true; echo "refused with $?" >&2
		gpu-shared exec --name attached --memory 5Gi --wait forever -- true`
	shell := lab.As("alice", withEnv(s.Command("sh", "-c", script), s.Program("")))
	shell.Dir = dir
	term := lab.OnTerminal(t, shell)
	lab.AwaitHas(t, term.Screen, "no GPU has 1", "refused with 125", "number 6 of 6")
	lab.Check(t, syscall.Kill(-term.HostPID(), syscall.SIGHUP))
	other := s.submit("bob", "seed/9", "memory=15Gi")
	s.await("seed/1 seed/2 seed/3 | seed/9 seed/4 seed/5 seed/6 seed/7 seed/8")
	if left := s.Events(client.EventLeftQueue); len(left) != 1 || left[0].Owner.Name != "attached" || left[0].User != "alice" {
		t.Errorf("the events are %+v", left)
	}
	ids := strings.Fields(term.Stdout())
	if files, _ := filepath.Glob(dir + "/*"); len(files) != 8 || len(ids) != 8 || ids[0] != string(s.Share("seed/1").ID) {
		t.Fatalf("the ids are %v, and the files %v", ids, files)
	}
	lab.AwaitHas(t, func() string { return lab.ReadFile(t, dir+"/gpu-shared-"+ids[0]+".out") }, "running")

	lab.Fails(t, lab.As("bob", s.CLI("set", "seed/8", "--memory", "1Gi")), "not yours")
	lab.Fails(t, lab.As("alice", s.CLI("set", "seed/8", "--memory", "1Ti")), "no GPU has")
	lab.CheckHas(t, lab.Output(t, lab.As("alice", s.CLI("set", "seed/8", "--memory", "100Mi", "--priority", "high"))), "now asks for memory 100Mi")
	s.await("seed/1 seed/2 seed/3 seed/8 | seed/9 seed/4 seed/5 seed/6 seed/7")
	lab.Output(t, lab.As("alice", s.CLI("set", ids[6], "--memory", "6Gi")))
	s.KillDaemon()
	s.StartDaemon()
	if s.AwaitQueued("seed/7").Request.Memory.Bytes != 6*GiB || string(s.Share("seed/8").ID) != ids[7] {
		t.Errorf("after a restart the queue is %+v", s.Status().Queue)
	}
	if shown := lab.Output(t, s.CLI("status", "--user", "Bob")); strings.Contains(shown, "alice") || !strings.Contains(shown, "seed/9") {
		t.Errorf("bob's status is\n%s", shown)
	}

	lab.Fails(t, lab.As("bob", s.CLI("stop", "--user", "alice")), "not yours")
	lab.Fails(t, lab.As("alice", s.CLI("stop", "sead*")), "no share")
	lab.Fails(t, s.CLI("stop", "--user", "alcie"), "no such user")
	lab.Output(t, lab.As("alice", s.CLI("stop", "seed*")))
	s.await("seed/9 |")
	if ended := s.History(); len(ended) != 4 {
		t.Errorf("some that waited have run: %+v", ended)
	}
	lab.Output(t, s.CLI("stop", "--user", "bob"))
	other.Wait()
	s.await("|")
}
