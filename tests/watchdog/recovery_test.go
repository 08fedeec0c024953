package watchdog

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestOverrunWhileTheDaemonIsAwayIsKilledWhenItIsBack(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	tenant, ends := run(t, runc, "tenant", memory("2Gi")), run(t, runc, "ends", memory("4Gi"))
	tenant.Context(0).Alloc(512 * MiB)
	node.KillDaemon()
	ends.Close()
	rogue, pid := tenant.rogue()
	rogue.Alloc(2 * GiB)

	node.StartDaemon()
	checkKilled(t, rogue)
	checkKills(t, node, pid)
	node.AwaitShares(1)
	checkFills(t, node, tenant, 2*GiB)
}

func TestTornRecordHarmsNoOtherShareAndItsTenantsMemoryIsNotPromised(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	torn, sound := run(t, runc, "torn", memory("4Gi")), run(t, runc, "sound", memory("2Gi"))
	torn.Context(0).Alloc(3 * GiB)
	record := filepath.Join(node.StateDir(), "ledger", string(shareOf(t, node, "torn").ID)+".json")
	node.KillDaemon()
	lab.Check(t, os.Truncate(record, 40))
	node.StartDaemon()

	if gpu := node.Status().GPUs[0]; gpu.Booked != 2*GiB || gpu.Others < 3*GiB {
		t.Errorf("%v is booked, and others hold %v", gpu.Booked, gpu.Others)
	}
	lab.CheckHas(t, node.Events(client.EventLostShare)[0].Message, record, "restart it")
	torn.Refused(GiB)
	rogue, pid := sound.rogue()
	overrun(t, rogue, 2*GiB)
	checkKills(t, node, pid)
}

func TestFullDiskRefusesNewSharesAndLeavesTheOldOnesWatched(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	lab.NeedSandbox(t)
	lab.Check(t, os.Mkdir(node.StateDir(), 0o755))
	lab.Check(t, unix.Mount("small", node.StateDir(), "tmpfs", 0, "size=256k,mode=755"))
	node.StartDaemon()
	runc := node.Runc()
	tenant := run(t, runc, "tenant", memory("2Gi"))
	filler := filepath.Join(node.StateDir(), "filler")
	if err := os.WriteFile(filler, make([]byte, MiB), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the disk gave %v", err)
	}

	lab.Fails(t, runc.Run(lab.Container{Request: memory("1Gi")}), "no space left", "has room")
	lab.Fails(t, node.CLI("set", "tenant", "--memory", "4Gi"), "no space left")
	if total := tenant.Total(0); total != 2*GiB {
		t.Errorf("a change that was refused left the cap at %d MiB", total/MiB)
	}
	rogue, pid := tenant.rogue()
	overrun(t, rogue, 2*GiB)
	checkKills(t, node, pid)

	node.KillDaemon()
	node.StartDaemon()
	if booked := node.AwaitShares(1).GPUs[0].Booked; booked != 2*GiB {
		t.Errorf("%v is booked", booked)
	}
	lab.Check(t, os.Remove(filler))
	run(t, runc, "later", memory("1Gi"))
}

func TestNewContainersGetAnUpgradedDriverAndOldOnesGoOn(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	old := run(t, runc, "old", memory("2Gi"))
	old.Context(0)
	lab.Check(t, node.Sim.UpgradeDriver("600.10.01"))

	fresh := run(t, runc, "fresh", memory("2Gi"))
	lab.CheckHas(t, lab.Output(t, runc.Exec("fresh", "cat", "/proc/mounts")), "libcuda.so.600.10.01")
	for _, c := range []container{old, fresh} {
		c.Context(0).Alloc(GiB)
		c.Refused(GiB)
	}
}
