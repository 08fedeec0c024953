package watchdog

import (
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestSetGrowsIntoRoomAndShrinksOnlyToWhatIsUsed(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	train := run(t, runc, "train", memory("2Gi"))
	run(t, runc, "eval", memory("4Gi"))
	train.Context(0).Refused(3 * GiB)

	lab.CheckHas(t, lab.Output(t, node.CLI("set", "train", "--memory", "5Gi")), "5Gi", "until the container stops")
	train.Alloc(3 * GiB)
	lab.Fails(t, node.CLI("set", "train", "--memory", "8Gi"), "cannot grow", "6.74Gi", "gpu-shared status")
	lab.Fails(t, node.CLI("set", "train", "--memory", "2Gi"), "uses 3.15Gi", "--force")
	if total := train.MemInfo().Total; total != 5*GiB {
		t.Errorf("after two refusals the cap is %d MiB", total/MiB)
	}

	lab.Output(t, node.CLI("set", "train", "--memory", "4Gi"))
	node.KillDaemon()
	node.StartDaemon()
	if booked, total := node.Status().GPUs[0].Booked, train.MemInfo().Total; booked != 8*GiB || total != 4*GiB {
		t.Errorf("after a restart %v is booked, and the cap is %d MiB", booked, total/MiB)
	}
	checkKills(t, node)

	lab.Output(t, node.CLI("set", "--force", "train", "--memory", "2Gi"))
	checkKilled(t, train.Probe)
	if changes := node.Events(client.EventSet); len(changes) != 3 {
		t.Errorf("the changes on record are %+v", changes)
	}
}

func TestSetFindsAShareByNameIDOrUniquePrefix(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	train, longer := run(t, runc, "train", memory("1Gi")), run(t, runc, "train-more", memory("1Gi"))
	id := string(shareOf(t, node, "train").ID)
	for i, name := range []string{"train", id, id[:8], " train "} {
		size := []string{"2Gi", "3 GB", "4096m", "5gi"}[i]
		lab.Output(t, node.CLI("set", name, "--memory", size))
		if total := train.Total(0); total != uint64(i+2)*GiB {
			t.Errorf("after setting %q to %s the cap is %d MiB", name, size, total/MiB)
		}
	}
	lab.Fails(t, node.CLI("set", "tra", "--memory", "2Gi"), "fits 2 shares", id)
	lab.Fails(t, node.CLI("set", "serve", "--memory", "2Gi"), "no share", "gpu-shared status")
	lab.Fails(t, node.CLI("set", "train", "--memory", "2048"), "unit")
	lab.Fails(t, node.CLI("set", "train"), "--memory")
	if total := longer.Total(0); total != GiB {
		t.Errorf("the other's cap is %d MiB", total/MiB)
	}
}

func TestAnyoneReadsAndAMemberChangesOnlyItsOwn(t *testing.T) {
	t.Parallel()
	const gid, member, other, stranger = 4242, 1000, 2000, 3000
	node := lab.StartNode(t, "t4")
	lab.Output(t, node.Command("groupadd", "--gid", "4242", "gpu-shared"))
	run(t, node.Runc(), "roots", memory("1Gi"))
	own := probe.Start(t, lab.AsUser(node.Exec(memory("1Gi")), member, gid))
	id := string(node.AwaitShares(2).Shares[1].ID)

	lab.CheckHas(t, lab.Output(t, lab.AsUser(node.CLI("status"), stranger)), "roots", id)
	lab.Fails(t, lab.AsUser(node.CLI("set", id, "--memory", "2Gi"), stranger), "not yours")
	lab.Fails(t, lab.AsUser(node.CLI("set", id, "--memory", "2Gi"), other, gid), "not yours")
	lab.Fails(t, lab.AsUser(node.CLI("set", "roots", "--memory", "2Gi"), member, gid), "not yours")
	lab.Fails(t, lab.AsUser(node.CLI("mig", "enable", "0"), member, gid), "only root")
	lab.Output(t, lab.AsUser(node.CLI("set", id, "--memory", "2Gi"), member, gid))
	if total := own.Total(0); total != 2*GiB {
		t.Errorf("the member's cap is %d MiB", total/MiB)
	}
}
