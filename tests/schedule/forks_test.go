package schedule

import (
	"fmt"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// leaveWithWorker starts a tenant in which a process has allocated, forked a worker and exited.
func leaveWithWorker(t *testing.T, node *lab.Node, name, keys string, size uint64) *probe.Probe {
	t.Helper()
	node.Sim.Tune(func(k *simgpu.Knobs) { k.ForksKeepMemory = true })
	// The kernel lets the watchdog see the process before it ends.
	script := fmt.Sprintf(`"$0" "context 0" "alloc %d" "spin 1000000000" fork >/dev/null 2>&1; exec "$0"`, size)
	p := probe.Start(t, node.Exec(lab.Keys(keys+" name="+name), "sh", "-c", script, lab.Built(t, "test/probe")))
	t.Cleanup(func() { _ = node.CLI("stop", name).Run() }) // it may have ended
	if used := node.Sim.Cards()[0].Used; used < size {
		t.Fatalf("the card holds only %d MiB", used/MiB)
	}
	return p
}

func TestOwnerGetsWhatADeadBorrowersWorkerKeeps(t *testing.T) {
	t.Parallel()
	for name, delay := range map[string]time.Duration{"at once": 0, "once it is overdue": 25 * time.Second} {
		t.Run(name, func(t *testing.T) {
			if delay > 0 {
				lab.Slow(t)
			}
			t.Parallel()
			node := lab.StartNode(t, "t4")
			owner := start(t, node, "name=owner memory=12Gi").Context(0)
			leaveWithWorker(t, node, "within", "memory=1Gi memory-limit=12Gi", 512*MiB)
			borrower := leaveWithWorker(t, node, "borrower", "memory=1Gi memory-limit=12Gi", 10*GiB)
			time.Sleep(delay) // the watchdog expects a dead process's memory back for 20 s
			owner.Alloc(GiB)
			node.CheckKills()

			owner.Alloc(10 * GiB)
			lab.CheckHas(t, node.CheckKills("borrower")[0].Message, "inherited the driver's descriptors", "past its guarantee of 1Gi", `exec "owner"`)
			borrower.Must("pid")
		})
	}
}

func TestOwnerGetsWhatAWorkerKeepsAfterTheBorrowersCommandHasExited(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	owner := start(t, node, "name=owner memory=12Gi").Context(0)
	borrower := leaveWithWorker(t, node, "borrower", "memory=1Gi memory-limit=12Gi", 10*GiB)
	_, _ = borrower.Do("exit 0") // it does not answer
	owner.Alloc(11 * GiB)
}

func TestTenantWhoseWorkerKeepsMemoryIsNotParkedAndNobodyIsKilled(t *testing.T) {
	t.Parallel()
	node := lab.StartParkingNode(t, "t4")
	leaveWithWorker(t, node, "p", "memory=10Gi park-after=1s", 4*GiB)
	node.AwaitIdle("p", 1)
	lab.Fails(t, node.CLI("park", "p"))
	lab.Fails(t, node.Exec(lab.Keys("memory=10Gi"), "true"), "no GPU has 10Gi free")
	checkState(t, node, "p", client.StateRunning)
	node.CheckKills()
}
