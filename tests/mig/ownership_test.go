package mig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func partition(t *testing.T, node *lab.Node, profile string, start int) string {
	t.Helper()
	uuid, err := node.Sim.Partition(0, profile, start)
	lab.Check(t, err)
	return uuid
}

// outsider starts a process with no share on a partition.
func outsider(t *testing.T, node *lab.Node, uuid string) *probe.Probe {
	t.Helper()
	cmd := node.Command(lab.Built(t, "test/probe"))
	cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES="+uuid)
	return probe.Start(t, cmd).Context(0)
}

func TestSomeoneElsesFreePartitionIsUsedButNeverDestroyed(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	runc := node.Runc()
	busy := outsider(t, node, partition(t, node, "3g.20gb", 0))
	free := partition(t, node, "3g.20gb", 4)

	tenant := run(t, runc, "tenant", memory("10Gi"))
	equal(t, "its partition", node.Status().Shares[0].GPUs[0].Partition.UUID, free)
	refused(t, runc, memory("10Gi"), "no more partitions")
	lab.CheckHas(t, lab.Output(t, node.CLI("mig", "list")), "someone else", "a process with no share", `container "tenant"`)
	node.KillDaemon()
	tenant.Close()
	busy.Close()
	node.StartDaemon()

	refused(t, runc, memory("30Gi"), "room for a 3g.20gb partition at most")
	lab.Fails(t, node.CLI("mig", "disable", "0"), "not ours to destroy")
	equal(t, "the layout", layout(node), "3g.20gb@0 3g.20gb@4")
}

func TestBusyPartitionIsNeverTouchedWhileOthersComeAndGo(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	runc := node.Runc()
	busy := run(t, runc, "busy", lab.Request{"memory": "8Gi", "compute": "20"})
	held, place, uuid := busy.Alloc(8*GiB), layout(node), busy.UUIDs()[0]
	for i, size := range []string{"1Gi", "15Gi", "8Gi", "1Gi", "15Gi", "8Gi"} {
		p := run(t, runc, fmt.Sprint("job", i), memory(size))
		refused(t, runc, memory("100%"), "room for")
		if i%2 == 0 {
			node.KillDaemon()
			node.StartDaemon()
		}
		p.Close()
		awaitLayout(t, node, place)
	}
	busy.Free(held)
	equal(t, "its device", probe.Start(t, runc.Exec("busy", lab.ProbePath)).UUIDs()[0], uuid)
}

func TestOurPartitionIsDestroyedOnlyOnceAnOutsiderHasLeftIt(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	runc := node.Runc()
	tenant := run(t, runc, "tenant", memory("100%"))
	squatter := outsider(t, node, node.Status().Shares[0].GPUs[0].Partition.UUID)
	tenant.Close()
	node.AwaitShares(0)
	refused(t, runc, memory("1Gi"), "no more partitions")
	squatter.Alloc(GiB)
	squatter.Close()
	awaitLayout(t, node, "")
}

// A crash can fall after the record of a partition is written, and before it has the UUID.
func TestPartitionThatACrashLeftHalfRecordedIsReclaimed(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	tenant := run(t, node.Runc(), "tenant", memory("100%"))
	s := node.Status().Shares[0]
	node.KillDaemon()
	tenant.Close()
	lab.Check(t, os.Remove(filepath.Join(node.StateDir(), "ledger", string(s.ID)+".json")))
	rewriteLedger(t, node, s.GPUs[0].Partition.UUID, "")
	node.StartDaemon()
	awaitLayout(t, node, "")
}

func rewriteLedger(t *testing.T, node *lab.Node, old, with string) {
	t.Helper()
	records, err := filepath.Glob(node.StateDir() + "/ledger/*")
	lab.Check(t, err)
	for _, path := range records {
		text := lab.ReadFile(t, path)
		lab.CheckHas(t, text, old)
		lab.WriteFile(t, path, strings.ReplaceAll(text, old, with), 0o600)
	}
}

func TestAfterARebootStaleRecordsGoAndAContainerGetsANewPartition(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	runc := node.Runc()
	bundle := runc.Bundle(lab.Container{Name: "tenant", Request: memory("15Gi")})
	tenant := probe.Start(t, bundle.Run())
	before := node.Status().Shares[0].GPUs[0].Partition
	node.KillDaemon()
	tenant.Close()
	lab.Check(t, node.Sim.Reset(0))
	rewriteLedger(t, node, strings.TrimSpace(lab.ReadFile(t, "/proc/sys/kernel/random/boot_id")), "an-earlier-boot")
	// A boot script makes one where ours used to be.
	theirs := partition(t, node, before.Profile, before.Start)
	busy := outsider(t, node, theirs)

	node.StartDaemon()
	node.AwaitEmpty()
	tenant = probe.Start(t, bundle.Run())
	equal(t, "the total", tenant.Total(0), 19968*MiB)
	if uuid := node.Status().Shares[0].GPUs[0].Partition.UUID; uuid == before.UUID || uuid == theirs {
		t.Errorf("it has the partition %s again", uuid)
	}
	busy.Close()
	tenant.Close()
	awaitLayout(t, node, fmt.Sprintf("%s@%d", before.Profile, before.Start))
	run(t, runc, "later", memory("1Gi")).Close()
	awaitLayout(t, node, fmt.Sprintf("%s@%d", before.Profile, before.Start))
}
