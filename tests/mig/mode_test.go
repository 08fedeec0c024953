package mig

import (
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestH100SwitchesAtOnceButOnlyWhenIdleAndOnlyWhenTold(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	runc := node.Runc()
	insists := lab.Request{"memory": "4Gi", "isolation": "mig"}
	refused(t, runc, insists, "not in MIG mode")
	lab.Fails(t, node.Exec(insists), "not in MIG mode")

	soft := run(t, runc, "soft", memory("4Gi"))
	lab.Fails(t, node.CLI("mig", "enable", "0"), "in use", "1 shares")
	soft.Close()
	node.AwaitEmpty()
	equal(t, "MIG", node.Sim.Cards()[0].MIG, false)
	lab.Await(t, "the card to be idle", func() bool { return len(node.Sim.Cards()[0].Processes) == 0 })

	lab.CheckHas(t, lab.Output(t, node.CLI("mig", "enable", "0")), "MIG on")
	tenant := run(t, runc, "tenant", insists)
	lab.Fails(t, node.CLI("mig", "disable", "0"), "in use")
	tenant.Close()
	node.AwaitEmpty()
	lab.CheckHas(t, lab.Output(t, node.CLI("mig", "disable", node.Sim.Cards()[0].UUID)), "MIG off")
	equal(t, "the changes on record", len(node.Events(client.EventMIGMode)), 2)
}

func TestPendingSwitchIsLeftToTheOperatorAndTheCardIsWithheldMeanwhile(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100")
	runc := node.Runc()
	lab.Fails(t, node.CLI("mig", "enable", "0"), "nvidia-smi --gpu-reset -i 0", "never")
	lab.CheckHas(t, lab.Output(t, node.CLI("mig", "list")), "MIG off, and on from its next reset")
	refused(t, runc, lab.Request{"memory": "4Gi", "isolation": "mig"}, "only at its next reset", "isolation=auto")
	refused(t, runc, memory("4Gi"), "only at its next reset", "--gpu-reset -i 0")
	lab.CheckHas(t, node.Events(client.EventUnhealthy)[0].Message, "GPU 0", "the driver said")
	equal(t, "MIG", node.Sim.Cards()[0].MIG, false)

	node.StopDaemon()
	lab.Await(t, "the reset", func() bool { return node.Sim.Reset(0) == nil })
	node.StartDaemon()
	run(t, runc, "tenant", memory("4Gi"))
	equal(t, "the share", heldAs(t, node, "tenant"), "0 1g.5gb")
}

func TestDaemonEnablesOnlyTheListedCardsThatAreIdle(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "h100,h100,h100,t4")
	node.Configure("[mig]\nenable = [\"0\", \"1\", \"3\"]\n")
	cmd := node.Command(lab.Built(t, "test/probe"))
	cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES="+node.Sim.Cards()[1].UUID)
	busy := probe.Start(t, cmd).Context(0)
	node.StartDaemon()
	for i, card := range node.Sim.Cards() {
		equal(t, "MIG on "+card.Name, card.MIG || card.MIGPending, i == 0)
	}
	lab.AwaitHas(t, node.Daemon.Stderr, "GPU 1 (H100 80GB HBM3) is in use", "GPU 3 (Tesla T4) has no MIG")
	busy.Alloc(GiB)
}

func TestModeCommandsNameTheirSlips(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	lab.Fails(t, node.CLI("mig", "enable", "0"), "has no MIG")
	lab.Fails(t, node.CLI("mig", "enable", "4"), "GPU", "4")
	lab.Fails(t, node.CLI("mig", "enable"), "needs one GPU")
	lab.Fails(t, node.CLI("mig", "enable", "0,1"), "not one GPU")
}

func TestTenantGetsItsCardsNodeAfterTheMinorsHaveMoved(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100,h100")
	runc := node.Runc()
	run(t, runc, "before", lab.Request{"memory": "4Gi", "devices": "0"}).Close()
	node.Sim.SwapMinors(0, 1)
	equal(t, "the card", run(t, runc, "after", lab.Request{"memory": "4Gi", "devices": "0"}).UUIDs()[0], node.Sim.Cards()[0].UUID)
}

func TestProfileWithNoPlacementsLeavesTheOthersUsable(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "a100+mig")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoPlacements = []string{"1g.5gb"} })
	node.StartDaemon()
	run(t, node.Runc(), "tenant", memory("4Gi"))
	equal(t, "the share", heldAs(t, node, "tenant"), "0 1g.10gb")
}
