package node

import (
	"context"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func stickMIG(node *lab.Node, stuck bool) {
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].MIGStuck = stuck })
}

func awaitMIGCalls(t *testing.T, node *lab.Node, count int) {
	t.Helper()
	lab.Await(t, "MIG calls to be stuck", func() bool { return node.Sim.Cards()[0].MIGCalls == count })
}

func TestStuckMIGCallBlocksNoOtherGrantAndKeepsItsPlace(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig,t4")
	runc := node.Runc()
	half := lab.Request{"memory": "18Gi", "isolation": "mig"}
	stickMIG(node, true)
	first := probe.Launch(t, runc.Run(lab.Container{Request: half}))
	awaitMIGCalls(t, node, 1)

	run(t, runc, "soft", lab.Request{"memory": "1Gi", "isolation": "soft"})
	lab.Output(t, node.CLI("set", "soft", "--memory", "2Gi"))
	second := probe.Launch(t, runc.Run(lab.Container{Request: half}))
	awaitMIGCalls(t, node, 2)
	lab.Fails(t, runc.Run(lab.Container{Request: half}), "no more partitions")

	stickMIG(node, false)
	lab.Await(t, "both partitions", func() bool { return len(node.Sim.Cards()[0].Instances) == 2 })
	if first.Exited() || second.Exited() {
		t.Error("a container that waited for its partition has failed")
	}
}

func TestPartitionWhoseCreationEndsLateIsDestroyed(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "a100+mig")
	stickMIG(node, true)
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	go func() {
		_, _ = client.New(node.StateDir()).Grant(ctx, client.Ask{
			Owner: share.Owner{Kind: share.KindContainer, ID: "impatient"}, Request: share.Request{Memory: share.Memory{Percent: 100}},
		})
	}()
	awaitMIGCalls(t, node, 1)
	giveUp()
	node.AwaitShares(0)

	stickMIG(node, false)
	lab.Await(t, "room for a whole partition", func() bool { return node.Status().LargestFit > 0 })
	if left := node.Sim.Cards()[0].Instances; len(left) != 0 {
		t.Errorf("%+v is left", left)
	}
}
