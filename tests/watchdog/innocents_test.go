package watchdog

import (
	"fmt"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// pastItsCap gives a tenant of 2Gi that has taken all that was free, and has then loaded 512Mi of code.
func pastItsCap(t *testing.T, node *lab.Node, runc *lab.Runc) (tenant container, buffer uint64) {
	t.Helper()
	tenant = run(t, runc, "tenant", memory("2Gi"))
	buffer = tenant.Context(0).Alloc(GiB)
	checkFills(t, node, tenant, 2*GiB)
	tenant.Load(512 * MiB)
	lab.Await(t, "the overrun to be seen", func() bool { return len(node.Events(client.EventOverrun)) > 0 || tenant.Exited() })
	checkKills(t, node)
	return tenant, buffer
}

func TestLazilyLoadedCodePastTheCapIsRefusedMoreAndNotKilled(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	tenant, buffer := pastItsCap(t, node, node.Runc())
	lab.CheckHas(t, node.Events(client.EventOverrun)[0].Message, "tenant", "cap of 2Gi", "no call could refuse")
	tenant.Refused(2 * MiB)
	tenant.Free(buffer)
	tenant.Refused(GiB)
	tenant.Alloc(256 * MiB)
	checkKills(t, node)
}

func TestOverrunThatNoCallCouldRefuseIsKilledOnceItDoesHarm(t *testing.T) {
	t.Parallel()
	for why, then := range map[string]func(*testing.T, *lab.Node, container){
		"past the 1Gi more": func(_ *testing.T, _ *lab.Node, tenant container) { _, _ = tenant.Do("load %d", 768*MiB) },
		"went on growing": func(_ *testing.T, _ *lab.Node, tenant container) {
			for i := 0; i < 100 && !tenant.Exited(); i++ {
				_, _ = tenant.Do("load %d", 2*MiB)
				time.Sleep(300 * time.Millisecond)
			}
		},
		"promised to another share": func(t *testing.T, node *lab.Node, tenant container) {
			run(t, tenant.runc, "neighbour", memory("4Gi"))
			gpu := node.Status().GPUs[0]
			outsider := probe.Start(t, node.Command(lab.Built(t, "test/probe"))).Context(0)
			outsider.Alloc(uint64(gpu.Free)) // with its context, a little more than is free
		},
	} {
		t.Run(why, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "t4")
			tenant, _ := pastItsCap(t, node, node.Runc())
			then(t, node, tenant)
			checkKilled(t, tenant.Probe)
			lab.CheckHas(t, node.Events(client.EventKill)[0].Message, why)
		})
	}
}

func TestMemoryPastACapIsNotGivenToANewShare(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	pastItsCap(t, node, runc)
	rest := node.Status().GPUs[0].Free
	neighbour := run(t, runc, "neighbour", memory(fmt.Sprintf("%dB", int64(rest))))
	neighbour.Context(0)
	checkFills(t, node, neighbour, uint64(rest))
	checkKills(t, node)
}

func TestPinnedHostMemoryGetsNobodyKilledOnACardThatSharesTheHosts(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoDeviceMemory, k.Cards[0].PinnedCounts = true, true })
	node.Configure(`capacity = "8Gi"`)
	node.StartDaemon()
	tenant := run(t, node.Runc(), "tenant", memory("1Gi"))
	tenant.Context(0).Must("pinned %d", 3*GiB)
	lab.Await(t, "the figure to be seen", func() bool { return len(node.Events(client.EventOverrun)) > 0 || tenant.Exited() })
	checkKills(t, node)
	tenant.Must("pid")
}

func TestProcessesAreListedOnlyWhenTheCardsTotalMoves(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	tenant := run(t, node.Runc(), "tenant", memory("1Gi"))
	tenant.Context(0)
	lab.Await(t, "a second with no listing", func() bool {
		before := node.Sim.Cards()[0].Listings
		time.Sleep(time.Second)
		return node.Sim.Cards()[0].Listings == before
	})
	rogue, _ := tenant.rogue()
	overrun(t, rogue, GiB)
}

func TestDriversCgroupLimitProtectsNothing(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4", func(c *simgpu.Config) { c.CgroupLimits = true })
	rogue, _ := run(t, node.Runc(), "tenant", memory("1Gi")).rogue()
	rogue.Refused(GiB)
	if protected := node.Sim.Cards()[0].Protected; protected != 0 {
		t.Errorf("the driver keeps %d MiB for the tenant's cgroup", protected/MiB)
	}
}
