package e2e

import (
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// checkCards checks that a probe sees the node's cards with these NVML indexes, and no others.
func checkCards(t *testing.T, node *lab.Node, p *probe.Probe, indexes ...int) {
	t.Helper()
	gpus := node.Status().GPUs
	var want []string
	for _, index := range indexes {
		want = append(want, gpus[index].UUID)
	}
	got := p.UUIDs()
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("CUDA sees %v, want GPUs %v: %v", got, indexes, want)
	}
}

func TestPlacementSpreadsOrPacks(t *testing.T) {
	onEach(t, []string{"spread", "pack"}, func(t *testing.T, placement string) {
		node := lab.NewNode(t, "t4,t4")
		node.Configure(`placement = "` + placement + `"`)
		node.StartDaemon()
		runc := node.Runc()
		first := probe.Start(t, runc.Run(lab.Container{Request: memory("2Gi")}))
		second := probe.Start(t, runc.Run(lab.Container{Request: memory("2Gi")}))
		if together := slices.Equal(first.UUIDs(), second.UUIDs()); together != (placement == "pack") {
			t.Errorf("the containers got %v and %v", first.UUIDs(), second.UUIDs())
		}
	})
}

func TestSeveralGPUsAreGrantedAllOrNone(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,p4,t4")
	runc := node.Runc()
	lab.Fails(t, runc.Run(refused(lab.Request{"memory": "10Gi", "gpus": "3", "devices": "0,1,2"})), "10Gi")
	node.AwaitEmpty()

	p := probe.Start(t, runc.Run(lab.Container{Request: lab.Request{"memory": "10Gi", "gpus": "2"}}))
	checkCards(t, node, p, 0, 2)
	for ordinal := range 2 {
		p.Context(ordinal).Alloc(8 * GiB)
		p.Refused(2 * GiB)
	}
}

func TestPercentageIsOfTheCardThatWasGranted(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "p4,a100")
	p := probe.Start(t, node.Runc().Run(lab.Container{Request: lab.Request{"memory": "25%", "gpus": "2", "devices": "0,1"}}))
	uuids := p.UUIDs()
	for _, gpu := range node.Status().GPUs {
		quarter := uint64(gpu.Usable) / 4
		if got := p.Total(slices.Index(uuids, gpu.UUID)); got > quarter || got < quarter-2*MiB {
			t.Errorf("the cap on %s is %d MiB, want %d", gpu.Name, got/MiB, quarter/MiB)
		}
	}
}

func TestConfigGivesDefaultsAndBounds(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	node.Configure("[defaults]\nmemory = \"3Gi\"\n[max]\nmemory = \"6Gi\"\n")
	node.StartDaemon()
	runc := node.Runc()
	lab.Fails(t, runc.Run(refused(memory("7Gi"))), "7Gi", "6Gi")
	for _, asks := range []string{"GPU_SHARED_GPUS=1", "NVIDIA_VISIBLE_DEVICES=all"} {
		checkContainerCap(t, probe.Start(t, runc.Run(lab.Container{Env: []string{asks}})), 3*GiB)
	}
	probe.Start(t, runc.Run(lab.Container{}))
	node.AwaitShares(2)
}

func TestMemoryHeldOutsideAnyShareIsNotPromised(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	tenant := probe.Start(t, runc.Run(lab.Container{Request: memory("4Gi")})).Context(0)
	outsider := probe.Start(t, node.Command(lab.Built(t, "test/probe"))).Context(0)
	outsider.Alloc(8 * GiB)
	lab.Await(t, "the outsider to be noticed", func() bool { return node.Status().GPUs[0].Others >= 8*GiB })

	lab.Fails(t, runc.Run(refused(memory("2Gi"))), "2Gi")
	if told, actual := tenant.MemInfo().Free, outsider.MemInfo().Free; told > actual {
		t.Errorf("the tenant is told of %d MiB free, but the card has %d", told/MiB, actual/MiB)
	}
}
