// Package borrow tests memory-limit, with the real library and the real daemon on simulated cards.
package borrow

import (
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB

	killed = 128 + int(syscall.SIGKILL)
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

func start(t lab.TB, node *lab.Node, keys string) *probe.Probe {
	t.Helper()
	return probe.Start(t, node.Exec(lab.Keys(keys))).Context(0)
}

func TestTwelveTenantsEachUseFourGiInTurnWithNoKill(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	var tenants []*probe.Probe
	for range 12 {
		tenants = append(tenants, probe.Start(t, runc.Run(lab.Container{Request: lab.Keys("memory=1Gi memory-limit=12Gi")})).Context(0))
	}
	for _, p := range tenants {
		held := p.Alloc(4 * GiB)
		if told := p.MemInfo(); told.Total < 4*GiB || told.Total > 4*GiB+256*MiB || told.Free != 0 {
			t.Errorf("while it borrows it is told %+v, want what it holds and nothing free", told)
		}
		p.Free(held)
		if total, most := p.MemInfo().Total, p.Total(0); total != GiB || most != 12*GiB {
			t.Errorf("the total is %d MiB and the device's %d MiB, want the guarantee and the limit", total/MiB, most/MiB)
		}
	}
	node.CheckKills()
}

func TestOwnerGetsItsGuaranteeBackOnEveryRouteAndTheVictimIsToldForWhom(t *testing.T) {
	t.Parallel()
	for _, route := range []string{"alloc", "managed", "pool", "context", "library-less"} {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "t4", func(c *simgpu.Config) { c.CgroupLimits = true })
			borrower := probe.Start(t, node.Runc().Run(lab.Container{Request: lab.Keys("name=borrower memory=1Gi memory-limit=100%")})).Context(0)
			borrower.Alloc(9 * GiB)
			if route == "context" {
				for err := error(nil); err == nil; {
					_, err = borrower.Do("alloc %d", 16*MiB)
				}
			}
			owner := probe.Start(t, node.Exec(lab.Keys("name=owner memory=12Gi")))
			switch route {
			case "library-less":
				owner.Must("driver %s", node.CopyOfDriver())
				owner.Context(0)
			case "context":
				owner.Context(0)
			default:
				if free := owner.Context(0).MemInfo().Free; free < 11*GiB {
					t.Errorf("the owner is told of %d MiB free", free/MiB)
				}
				owner.Must("%s %d", route, 11*GiB)
			}
			if status := borrower.Wait(); status != killed {
				t.Errorf("the borrower ended with status %d", status)
			}
			for _, told := range []string{borrower.Stderr(), node.CheckKills("borrower")[0].Message} {
				lab.CheckHas(t, told, "past its guarantee of 1Gi", `exec "owner"`, "needed that memory back")
			}
		})
	}
}

func TestMemoryIsTakenBackGentlyFirstAndFromTheLowestPriority(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	owner := start(t, node, "name=owner memory=12Gi")
	pooled := start(t, node, "name=pooled memory=1Gi memory-limit=12Gi priority=low")
	low, large := start(t, node, "name=low memory=1Gi memory-limit=12Gi priority=low"), start(t, node, "name=large memory=1Gi memory-limit=12Gi")
	low.Alloc(3 * GiB)
	large.Alloc(4 * GiB)
	large.Refused(7*GiB + 512*MiB)
	pooled.Must("pool %d", 5*GiB)
	lab.AwaitHas(t, large.Stderr, "may borrow up to 12288Mi")
	lab.CheckHas(t, lab.Output(t, node.CLI("status")), "3.1Gi (limit 12Gi)")
	lab.CheckHas(t, lab.Output(t, node.CLI("top", "--interval=100ms")), "has borrowed 3.1Gi, and may reach 12Gi")

	owner.Alloc(6 * GiB)
	node.CheckKills()
	owner.Alloc(3 * GiB)
	node.CheckKills("low")
	pooled.Alloc(MiB)
	low.Wait()
	node.AwaitShares(3)
	lab.CheckHas(t, lab.Output(t, node.CLI("history")), "1Gi (borrowed 2.1Gi, limit 12Gi)", "killed")
}

func TestABorrowersIdlePoolGoesToAnotherBorrower(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	first, second := start(t, node, "memory=1Gi memory-limit=12Gi"), start(t, node, "memory=1Gi memory-limit=12Gi")
	first.Must("pool %d", 10*GiB)
	second.Alloc(10 * GiB)
	first.Refused(10 * GiB)
	node.CheckKills()
}

func TestCodeThatLoadsLazilyFindsRoomBesideAGreedyBorrower(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	owner, greedy := start(t, node, "memory=8Gi"), start(t, node, "name=greedy memory=1Gi memory-limit=100%")
	for size := uint64(8 * GiB); size >= 2*MiB; {
		if _, err := greedy.Do("alloc %d", size); err != nil {
			size /= 2
		}
	}
	owner.Load(500 * MiB)
	greedy.Wait()
	owner.Load(500 * MiB)
	node.CheckKills("greedy")
}

func TestWithTheDaemonAwayNobodyBorrowsMoreAndAnOwnerWaitsForIt(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	owner, borrower := start(t, node, "memory=10Gi"), start(t, node, "name=borrower memory=1Gi memory-limit=100%")
	borrower.Alloc(9 * GiB)
	node.KillDaemon()
	lab.Await(t, "the loan to lapse", func() bool {
		address, err := borrower.Do("alloc %d", 2*MiB)
		if err == nil {
			borrower.Must("free %s", address[0])
		}
		return err != nil
	})
	owner.Alloc(GiB)
	done := make(chan error)
	go func() { _, err := owner.Do("alloc %d", 8*GiB); done <- err }()
	node.StartDaemon()
	lab.Check(t, <-done)
	node.CheckKills("borrower")
}

func TestLimitsAreCheckedAndCanBeSet(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4,a100+mig")
	lab.Fails(t, node.Exec(lab.Keys("memory=1Gi memory-limit=2Gi"), "true"), "takes the daemon")
	node.Configure("[defaults]\nmemory-limit = \"4Gi\"\n[max]\nmemory-limit = \"10Gi\"\n[quota]\nmemory-limit = \"15Gi\"")
	node.StartDaemon()
	for keys, word := range map[string]string{
		"memory=4Gi memory-limit=2Gi": "raise memory-limit", "memory=1Gi memory-limit=11Gi": "max.memory-limit",
		"memory=1Gi memory-limit=2Gi isolation=mig": "a partition cannot serve memory-limit", "memory=1Gi memory-limit=2Gi devices=1": "rules out memory-limit",
	} {
		lab.Fails(t, node.Exec(lab.Keys(keys), "true"), word)
	}
	start(t, node, "memory=6Gi").Refused(6 * GiB)
	p := start(t, node, "memory=1Gi name=p")
	p.Alloc(3 * GiB)
	p.Refused(GiB)
	lab.Fails(t, node.CLI("set", "p", "--memory-limit", "10Gi"), "quota of 15Gi")
	lab.Output(t, node.CLI("set", "p", "--memory-limit", "8Gi"))
	p.Alloc(4 * GiB)
	lab.Fails(t, node.CLI("set", "p", "--memory-limit", "4Gi"), "--force")
	lab.Output(t, node.CLI("set", "p", "--memory-limit", "1Gi", "--force"))
	if status := p.Wait(); status != killed {
		t.Errorf("it ended with status %d", status)
	}
}
