package kube_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestDRAExamplesGetWhatTheyAskFor(t *testing.T) {
	t.Parallel()
	// With ours as the default runtime, the shim sees these containers too, and must book nothing more.
	c, n := joinDRA(t, lab.NewNode(t, "rtx2080ti,t4"), draConfig, lab.KubeOptions{DefaultRuntime: true})
	for _, name := range []string{"two-gpus", "model", "one-budget"} {
		c.example(name)
	}

	two := n.enter("two-gpus", "main")
	if uuids := two.UUIDs(); len(uuids) != 2 || uuids[0] == uuids[1] {
		t.Fatalf("a claim for two GPUs sees %v", uuids)
	}
	for ordinal, g := range n.shareOf("two-gpus").GPUs {
		draCheckCap(t, two, ordinal, 4*lab.GiB)
		if g.Compute != 30 {
			t.Errorf("it has %v of %s, want 30%%", g.Compute, g.UUID)
		}
	}

	model := n.enter("model", "main")
	if got, t4 := model.UUIDs(), n.Sim.Cards()[1].UUID; !slices.Equal(got, []string{t4}) {
		t.Errorf("a claim for a T4 sees %v, want %s", got, t4)
	}
	draCheckCap(t, model, 0, 2*lab.GiB)
	if s := n.shareOf("model"); s.ComputeLimit != 50 || s.OnOverrun != share.KillContainer || s.GPUs[0].Compute != 0 {
		t.Errorf("a claim with parameters and no compute has %+v", s.Share)
	}

	var probes []*probe.Probe
	lab.Await(t, "both replicas", func() bool { return len(c.pods()) == 4 })
	for _, pod := range c.pods() {
		if pod.Labels["app"] == "one-budget" {
			probes = append(probes, n.enter(pod.Name, "main"), n.enter(pod.Name, "helper"))
		}
	}
	held := probes[0].Alloc(2 * lab.GiB)
	for _, p := range probes[1:] {
		p.Refused(2 * lab.GiB)
	}
	probes[0].Free(held)
	probes[3].Alloc(2 * lab.GiB)

	if shares := n.Status().Shares; len(shares) != 3 {
		t.Errorf("three claims have %d shares", len(shares))
	}
	n.checkBooks()
}

func TestDRAClaimWaitsUntilOneCardHasRoom(t *testing.T) {
	t.Parallel()
	c, n := startDRA(t, "t4,t4")
	allBut3Gi := draRequest(fmt.Sprint("memory: ", int64(n.Status().GPUs[0].Usable-3*share.GiB)))
	c.run("first", allBut3Gi)
	n.awaitRunning("first")
	c.run("second", allBut3Gi)
	n.awaitRunning("second")
	for _, g := range n.Status().GPUs {
		if g.Free != 3*share.GiB {
			t.Fatalf("GPU %d has %v free, want 3Gi", g.Index, g.Free)
		}
	}

	c.run("five", draRequest("memory: 5Gi"))
	n.awaitNoRoom("five")
	// Were it to look past the end of our slice, the scheduler would panic.
	c.run("many", "{requests: [{name: gpu, exactly: {deviceClassName: gpu-shared.io, count: 20, capacity: {requests: {memory: 1Mi}}}}]}")
	n.awaitNoRoom("many")
	// Sizes are rounded up to a MiB, and each card's time is booked on its own.
	c.run("busy", draRequest("memory: 1G, compute: 80"))
	c.run("busier", draRequest("memory: 1Gi, compute: 70"))
	n.awaitRunning("busy", "busier")
	c.run("third", draRequest("memory: 1Gi, compute: 31"))
	n.awaitNoRoom("third")

	n.remove("many", "third", "second")
	draCheckCap(t, n.enter("five", "main"), 0, 5*lab.GiB)
	n.checkBooks()
	n.remove("first", "five", "busy", "busier")
	n.awaitClean()
}

func TestDRAOffersOnlyWhatTheNodeCanGive(t *testing.T) {
	t.Parallel()
	c, n := joinDRA(t, lab.NewNode(t, "t4,p4"), draConfig+"[gpu.1]\noffer = \"memory-gib\"\n", lab.KubeOptions{})
	cards := n.Status().GPUs
	name := strings.ToLower(cards[0].UUID)
	awaitOffer := func(memory share.Bytes, healthy bool) {
		t.Helper()
		lab.Await(t, fmt.Sprint("an offer of ", memory, ", healthy: ", healthy), func() bool {
			devices := c.devicesOf(n.Name, "gpu")
			if len(devices) != 1 {
				t.Fatalf("%d cards are offered by DRA, want 1", len(devices))
			}
			offered := devices[name].Capacity["memory"].Value
			return offered.Value() == int64(memory) && *devices[name].Attributes["healthy"].BoolValue == healthy
		})
	}
	awaitOffer(cards[0].Usable, true)
	lab.Await(t, "the device plugin to offer the other card alone", func() bool {
		node, err := c.core.Nodes().Get(t.Context(), n.Name, meta.GetOptions{})
		lab.Check(t, err)
		offered := node.Status.Allocatable["gpu-shared.io/memory-gib"]
		return offered.Value() == int64(cards[1].Usable/share.GiB)
	})

	local := probe.Start(t, n.Exec(lab.Request{"memory": "10Gi", "devices": "0"}))
	awaitOffer(cards[0].Usable-10*share.GiB, true)
	c.run("large", draRequest("memory: 8Gi"))
	n.awaitNoRoom("large")
	local.Close()
	n.awaitRunning("large")
	awaitOffer(cards[0].Usable, true)

	n.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Lost })
	awaitOffer(cards[0].Usable, false)
	c.run("late", draRequest("memory: 1Gi"))
	n.awaitNoRoom("late")
	n.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Healthy })
	n.awaitRunning("late")
	n.checkBooks()
}

func TestDRASlipsAreExplainedAndBookNothing(t *testing.T) {
	t.Parallel()
	c, n := startDRA(t, "t4,t4")
	c.run("unit", draRequest("memory: 512m"))
	c.run("twice", "{requests: [{name: gpu, exactly: {deviceClassName: gpu-shared.io, count: 2, capacity: {requests: {memory: 1Gi}}}}]}")
	n.awaitEvent("unit", "write it like 512Mi")
	n.awaitEvent("twice", "distinctAttribute")
	n.awaitClean()

	// The second claim's pages would hide the first's, and its card would go uncapped.
	c.claim("one", draRequest("memory: 1Gi"))
	c.claim("other", draRequest("memory: 1Gi"))
	n.create(draPod("both", idle, "one", "other"))
	n.awaitPhase("both", core.PodFailed)
	n.awaitEvent("both", "in one request or claim")

	stranger := c.Kubectl("delete", "resourceslice", c.slicesOf(n.Name)[0].Name, "--kubeconfig", kubeconfigAs(t, c.Cluster, c.Namespace, "another-node"))
	lab.Fails(t, stranger, "on its own node")
}

func TestDRAClaimOnMIGCardGetsAPartition(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "a100+mig")
	foreign, err := node.Sim.Partition(0, "1g.5gb", 0)
	lab.Check(t, err)
	c, n := joinDRA(t, node, draConfig, lab.KubeOptions{})
	check := func(pod, profile string) {
		t.Helper()
		p := n.enter(pod, "main")
		s := n.shareOf(pod)
		if g := s.GPUs[0]; g.Partition.Profile != profile || !slices.Contains(s.Layers, client.LayerMIG) {
			t.Fatalf("claim %s has %+v under %v, want a %s", pod, g, s.Layers, profile)
		}
		p.Refused(uint64(s.GPUs[0].Cap))
		p.Alloc(uint64(s.GPUs[0].Cap) / 2)
	}

	c.example("mig")
	check("mig", "1g.10gb")
	// The foreign partition and the first claim's each lie across one of the two places for a 3g.20gb.
	c.run("large", draRequest("memory: 16Gi"))
	n.awaitNoRoom("large")
	n.remove("mig")
	check("large", "3g.20gb")
	c.run("timely", draRequest("memory: 1Gi, compute: 25"))
	check("timely", "2g.10gb")

	n.remove("large", "timely")
	n.awaitClean()
	if left := n.Sim.Cards()[0].Instances; len(left) != 1 || !slices.Contains(left[0].UUIDs, foreign) {
		t.Errorf("the card is left with %+v, want only %s", left, foreign)
	}
}
