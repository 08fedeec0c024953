package users

import (
	"fmt"
	"sync"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func (s server) start(user, keys string) *probe.Probe {
	s.t.Helper()
	return probe.Start(s.t, s.exec(user, keys)).Context(0)
}

func (s server) awaitBooked(name string, least, most share.Bytes) {
	s.t.Helper()
	lab.Await(s.t, fmt.Sprintf("%s to book %v to %v", name, least, most), func() bool {
		var sum share.Bytes
		for _, g := range s.Share(name).GPUs {
			sum += g.Cap
		}
		return sum >= least && sum <= most
	})
}

func TestAutoBooksOnEveryCardWithinOneQuotaAndGivesBack(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4,t4", "[quota]\nmemory = '12Gi'")
	p := s.start("alice", "name=a")
	first := p.Alloc(7 * GiB)
	p.Context(1).Alloc(3 * GiB)
	p.Refused(2 * GiB)
	p.Context(0).Free(first)
	p.Context(1).Alloc(7 * GiB) // at once: the cap on the first card has not fallen by itself yet
	s.awaitBooked("a", 10*GiB, 12*GiB)
	p.Context(0).Fill()
	s.CheckKills()
}

func TestAutoTakesNeitherAGuaranteeNorRoomThatIsKeptAndItsHeadroomIsFree(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	grower := s.start("alice", "memory=auto name=a")
	grower.Alloc(4 * GiB)
	owner := s.start("bob", "memory=9Gi name=b")
	grower.Refused(3 * GiB)
	owner.Fill()
	lab.Output(t, s.CLI("set", "a", "--priority", "low"))
	lab.Fails(t, s.CLI("set", "a", "--memory", "2Gi"), "memory=auto")

	waiter := s.submit("carol", "c", "memory=14Gi")
	owner.Close()
	s.await("a | c")
	grower.Refused(2 * GiB)
	lab.Await(t, "it to be told of no room", func() bool { return grower.MemInfo().Free < 2*GiB })
	waiter.Stop(syscall.SIGTERM)
	s.await("a |")
	grower.Alloc(8 * GiB)
	s.CheckKills()
}

func TestAutoSharesThatRaceFillTheCardAndNoneIsKilled(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	owner := s.start("root", "memory=4Gi")
	var racers sync.WaitGroup
	var probes []*probe.Probe
	for _, user := range []string{"alice", "bob", "mallory"} {
		probes = append(probes, s.start(user, ""))
	}
	for _, p := range probes {
		racers.Go(func() {
			for err := error(nil); err == nil; {
				_, err = p.Do("alloc %d", 200*MiB)
			}
		})
	}
	racers.Wait()
	owner.Fill()
	if g := s.Status().GPUs[0]; g.Free < 0 || g.Free > 400*MiB {
		t.Errorf("the card has %v free", g.Free)
	}
	s.CheckKills()
}

func TestAutoWaitsOutARestartAndTakesItsRoomFromABorrower(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	borrower := s.start("bob", "memory=1Gi memory-limit=14Gi")
	borrower.Must("pool %d", 12*GiB)
	p := s.start("alice", "name=a")
	s.KillDaemon()
	allocated := p.Later(fmt.Sprint("alloc ", 6*GiB))
	s.StartDaemon()
	allocated()
	s.awaitBooked("a", 6*GiB, 7*GiB)
	s.CheckKills()
}

func TestAutoIsParkedAndGrowsAfterItWakes(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4,t4", "[parking]\nhost-memory = '8Gi'")
	p := s.start("alice", "name=a park-after=1s").Hold(1 * GiB)
	lab.Output(t, s.CLI("park", "a"))
	p.Alloc(5 * GiB)
	p.Must("check")
	s.CheckKills()
}

func TestWhatGoesAroundTheLibraryIsBookedOrElseKilledWithTheCause(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "[quota]\nmemory = '4Gi'")
	p := probe.Start(t, s.exec("alice", "name=a"))
	p.Must("driver %s", s.CopyOfDriver())
	p.Context(0).Alloc(2 * GiB)
	s.awaitBooked("a", 2*GiB, 4*GiB)
	_, _ = p.Do("alloc %d", 4*GiB) // the kill may come before the reply
	p.Wait()
	lab.CheckHas(t, s.CheckKills("a")[0].Message, "quota", "went around")
}

func TestUserOutsideTheGroupGetsACapAndNoGuarantee(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4,t4", "[outsiders]\naction = 'kill'\n[defaults]\nwait = 'forever'")
	p := s.start("mallory", "memory=8Gi name=m devices=0")
	lab.CheckHas(t, p.Stderr(), "no guarantee")
	if total := p.MemInfo().Total; total != 8*GiB {
		t.Errorf("it sees %d", total)
	}
	p.Refused(8 * GiB)
	p.Alloc(2 * GiB)
	owner := s.start("alice", "memory=11Gi devices=0")
	p.Refused(3 * GiB)
	owner.Fill()
	lab.Fails(t, s.exec("mallory", "memory=1Gi compute=30", "true"), "compute", "group gpu-shared")
	lab.Fails(t, lab.As("mallory", s.CLI("set", "m", "--priority", "high")), "group gpu-shared")
	if events := s.Events(client.EventOutsider); len(events) > 0 || p.Close() != 0 {
		t.Errorf("it was an outsider: %v", events)
	}
}

func TestExecInsideAShareHasOneOfItsOwn(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4,t4", "")
	inner := s.Exec(lab.Keys("name=inner memory=6Gi devices=1")).Args
	for _, c := range []struct {
		user   string
		before []string
	}{{"alice", nil}, {"root", nil}, {"root", []string{"setpriv", "--reuid=alice", "--regid=alice", "--init-groups"}}} {
		p := probe.Start(t, s.exec(c.user, "name=outer memory=1Gi devices=0", append(c.before, inner...)...)).Context(0)
		p.Alloc(5 * GiB)
		p.Refused(1 * GiB)
		if s.await("outer inner |"); s.Share("inner").Use[0].Memory < 5*GiB || s.Share("outer").Use[0].Memory != 0 {
			t.Errorf("under %v, the shares are %+v", c, s.Status().Shares)
		}
		p.Close()
		s.AwaitEmpty()
	}
	s.CheckKills()
}

func TestSIGHUPReadsTheConfigAgainOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	s.submit("alice", "first", "memory=12Gi")
	s.submit("alice", "second", "memory=4Gi")
	reload := func(config string, words ...string) {
		s.Configure(config)
		s.Daemon.Signal(syscall.SIGHUP)
		lab.AwaitHas(t, func() string { return lab.Output(t, s.CLI("events")) }, words...)
	}
	reload("[quota]\nmemory = '3Gx'", "keeps its old config", "3Gx")
	reload("reserve = '1Gi'\n[quota]\nmemory = '13Gi'", "need `systemctl restart gpu-shared`")
	s.AwaitQueued("second", client.WaitQuota)
	reload("[quota]\nmemory = '14Gi'", "reload")
	s.await("first | second")
}

func TestOddNamesStayTextInJSONAndInPaths(t *testing.T) {
	t.Parallel()
	s := startServer(t, "t4", "")
	for _, name := range []string{".", "..", "a/b"} {
		lab.Fails(t, s.CLI("stop", name), "no share has")
	}
	s.submit("alice", "a\u009b\u202eé", "memory=1Gi")
	const escaped = `a\u009b\u202eé`
	lab.CheckHas(t, lab.Output(t, s.CLI("status", "--json")), escaped)
	lab.Output(t, s.CLI("stop", "a\u009b\u202eé"))
	s.AwaitEmpty()
	lab.CheckHas(t, lab.Output(t, s.CLI("events", "--json")), `"name":"`+escaped)
	lab.AwaitHas(t, func() string { return lab.Output(t, s.CLI("history", "--json")) }, escaped)
}
