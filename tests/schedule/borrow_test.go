package schedule

import (
	"fmt"
	"sync"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestLentMemoryThatCannotBeTakenBackIsNotPromised(t *testing.T) {
	t.Parallel()
	blind := func(node *lab.Node) {
		const notSupported = 3
		node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].ListError = notSupported })
	}
	for name, disable := range map[string]func(*lab.Node){
		"the watchdog only reports":     func(node *lab.Node) { restart(node, "[watchdog]\naction = \"report\"") },
		"NVML stops listing":            blind,
		"NVML does not list at a start": func(node *lab.Node) { blind(node); restart(node, "") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "t4")
			owner := start(t, node, "memory=5Gi").Context(0)
			borrower := start(t, node, "memory=1Gi memory-limit=12Gi").Hold(9 * GiB)
			disable(node)
			owner.Alloc(64 * MiB) // the watchdog lists processes only when memory moves
			lab.Await(t, "the watchdog to notice", func() bool {
				return node.Status().GPUs[0].Unwatched != "" || name == "the watchdog only reports"
			})
			lab.Fails(t, node.Exec(lab.Keys("memory=6Gi"), "true"), "no GPU has 6Gi free")

			next := enqueue(t, node, "next", "memory=6Gi")
			borrower.Close()
			next.Hold(5 * GiB)
			owner.Alloc(4 * GiB)
		})
	}
}

func TestRequestGoesWhereNoBorrowerIsHarmed(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	borrower := start(t, node, "memory=1Gi memory-limit=12Gi devices=0").Hold(10 * GiB)
	start(t, node, "memory=3584Mi devices=1")
	job := start(t, node, "memory=8Gi").Hold(7 * GiB)
	if got, want := job.UUIDs()[0], node.Sim.Cards()[1].UUID; got != want {
		t.Errorf("the job is on %s, want %s", got, want)
	}
	node.CheckKills()
	borrower.Must("check")
}

func TestQuotaHoldsAgainstEightSetsAtOnce(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	node.Configure("[quota]\nmemory-limit = \"16Gi\"")
	node.StartDaemon()
	for i := range 8 {
		start(t, node, fmt.Sprint("memory=1Gi name=t", i))
	}
	setAll := func(limit string) {
		var change client.Change
		lab.Check(t, change.Request.Set("memory-limit", limit))
		var sets sync.WaitGroup
		for i := range 8 {
			sets.Go(func() {
				if _, err := client.New(node.StateDir()).Set(t.Context(), fmt.Sprint("t", i), change); err != nil {
					lab.CheckHas(t, err.Error(), "quota of 16Gi")
				}
			})
		}
		sets.Wait()
	}
	for range 20 {
		setAll("9Gi")
		if granted := node.Status().Users[0].MemoryLimit; granted != 16*share.GiB {
			t.Fatalf("the limits add up to %v, want 16Gi: one of 9Gi and seven of 1Gi", granted)
		}
		setAll("1Gi")
	}
}
