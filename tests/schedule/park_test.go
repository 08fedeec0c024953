package schedule

import (
	"cmp"
	"slices"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// parkBorrower gives a parked tenant, named borrower, that held 7Gi on a guarantee of 1Gi.
func parkBorrower(t *testing.T, node *lab.Node) *probe.Probe {
	t.Helper()
	p := start(t, node, "name=borrower memory=1Gi memory-limit=12Gi park-after=1h").Hold(7 * GiB)
	lab.Output(t, node.CLI("park", "borrower"))
	return p
}

func TestBorrowerThatIsStoppedAsItWakesHoldsUpNoOwnerAndWakesWholeLater(t *testing.T) {
	t.Parallel()
	node := lab.StartParkingNode(t, "t4")
	owner := start(t, node, "memory=12Gi").Context(0)
	borrower := parkBorrower(t, node)
	pid, s := borrower.PID(), node.Share("borrower")
	lab.Check(t, syscall.Kill(pid, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	lab.Start(t, node.CLI("resume", "borrower"))
	node.AwaitOrder(s, lab.OrderRun)

	held := owner.Alloc(11 * GiB)
	if node.Order(s) == lab.OrderRun {
		t.Fatal("the owner has the memory, and the borrower still has the order to restore into it")
	}
	lab.Check(t, syscall.Kill(pid, syscall.SIGCONT))
	woken := borrower.Later("check")
	node.AwaitCalled("borrower")
	owner.Free(held)
	woken()
	node.CheckKills()
}

func TestWakeIsTakenBackWhileOneOfTwoProcessesIsStopped(t *testing.T) {
	t.Parallel()
	node := lab.StartParkingNode(t, "t4")
	owner, runc := start(t, node, "memory=12Gi").Context(0), node.Runc()
	small := probe.Start(t, runc.Run(lab.Container{Name: "c", Request: lab.Keys("name=c memory=1Gi memory-limit=12Gi park-after=1h")})).Hold(256 << 20)
	large := probe.Start(t, runc.Exec("c", lab.ProbePath)).Hold(7 * GiB)
	pid := slices.MaxFunc(node.Sim.Cards()[0].Processes, func(a, b simgpu.Process) int { return cmp.Compare(a.Memory, b.Memory) }).PID
	lab.Output(t, node.CLI("park", "c"))
	lab.Check(t, syscall.Kill(pid, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	lab.Start(t, node.CLI("resume", "c"))
	node.AwaitOrder(node.Share("c"), lab.OrderRun)

	owner.Free(owner.Alloc(11 * GiB))
	lab.Check(t, syscall.Kill(pid, syscall.SIGCONT))
	large.Must("check")
	small.Must("check")
	node.CheckKills()
}

func TestParkedBorrowerWakesBeforeTheQueue(t *testing.T) {
	t.Parallel()
	const job = "memory=4800Mi"
	node := lab.StartParkingNode(t, "t4")
	borrower := parkBorrower(t, node)
	var running []*probe.Probe
	for range 3 {
		running = append(running, start(t, node, job).Hold(4*GiB))
	}
	queued := enqueue(t, node, "queued", job)
	woken := borrower.Later("check")
	node.AwaitCalled("borrower")

	running[0].Close()
	lab.Await(t, "the first job's end", func() bool { return len(node.History()) == 1 })
	lab.Fails(t, node.Exec(lab.Keys(job+" wait=500ms"), "true"), "gave up")
	if queue := node.Status().Queue; len(queue) != 1 {
		t.Fatalf("a job has started before the borrower woke: the queue is %+v", queue)
	}
	running[1].Close()
	woken()
	queued.Must("pid")
	node.CheckKills()
}

func TestIdleTenantIsParkedForWhatAWakingBorrowerHeld(t *testing.T) {
	t.Parallel()
	node := lab.StartParkingNode(t, "t4")
	borrower := parkBorrower(t, node)
	start(t, node, "name=idle memory=12Gi park-after=1s").Hold(11 * GiB)
	borrower.Must("check")
	checkState(t, node, "idle", client.StateParked)
	node.CheckKills()
}

func TestParkedShareThatNoLongerFitsKeepsNoRoomAndSaysWhy(t *testing.T) {
	t.Parallel()
	node := lab.StartParkingNode(t, "t4")
	start(t, node, "name=large memory=14Gi park-after=1h").Hold(GiB)
	lab.Output(t, node.CLI("park", "large"))
	restart(node, "reserve = \"4Gi\"\n"+lab.ParkingConfig)
	lab.Start(t, node.CLI("resume", "large"))
	node.AwaitCalled("large")
	lab.Output(t, node.Exec(lab.Keys("memory=10Gi"), "true"))
	lab.Await(t, "its reason", func() bool { return node.Share("large").Parking.Reason == client.WaitCard })
}

func TestNobodyIsParkedForARequestThatTheQueueHoldsBack(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string]string{"without wait": "memory=8Gi", "with wait": "memory=8Gi wait=2s"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartParkingNode(t, "t4")
			start(t, node, "memory=6Gi")
			start(t, node, "name=idle memory=6Gi park-after=1s").Hold(GiB)
			enqueue(t, node, "first", "memory=15Gi")
			node.AwaitIdle("idle", 1)
			lab.Fails(t, node.Exec(lab.Keys(keys), "true"))
			if s := node.Share("idle"); s.State != client.StateRunning || s.Parking.Parks != 0 {
				t.Errorf("the idle tenant is %s, after %d parks", s.State, s.Parking.Parks)
			}
		})
	}
}
