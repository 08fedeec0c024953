package kube_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// withBothOffers gives a node whose card 0 goes to the DRA driver, and card 1 to the device plugin.
func withBothOffers(t *testing.T) (*draCluster, *draNode) {
	t.Helper()
	c, n := joinDRA(t, lab.NewNode(t, "t4,t4"), draConfig+"[gpu.1]\noffer = \"memory-gib\"\n", lab.KubeOptions{})
	n.awaitAllocatable(memoryGiB, 15)
	return c, n
}

func TestCardThatNeedsAResetLeavesBothOffers(t *testing.T) {
	t.Parallel()
	c, n := withBothOffers(t)
	name := strings.ToLower(n.Status().GPUs[0].UUID)
	for _, needsReset := range []bool{true, false} {
		n.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NeedsReset, k.Cards[1].NeedsReset = needsReset, needsReset })
		n.awaitAllocatable(memoryGiB, map[bool]int64{true: 0, false: 15}[needsReset])
		lab.Await(t, "the ResourceSlice to follow", func() bool {
			return *c.devicesOf(n.Name, "gpu")[name].Attributes["healthy"].BoolValue != needsReset
		})
	}
	n.awaitEvent(n.Name, "GPUUnhealthy", "reset")
}

func TestNextPodGetsItsWholeCapThoughTheDriverFreesMemorySlowly(t *testing.T) {
	t.Parallel()
	c, n := withBothOffers(t)
	n.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay, k.HideDead = 8*time.Second, true })
	fill := fmt.Sprintf(`[ "$(probe 'context 0' 'alloc %d' | grep -c ok)" = 2 ]`, 11*lab.GiB)
	n.create(newPod("limit", container("init", fill).limit(memoryGiB, 13), container("main", fill).limit(memoryGiB, 12)))
	for _, name := range []string{"first", "second"} {
		c.claim(name, draRequest("memory: 12Gi"))
		n.create(draPod(name, fill, name))
	}
	for _, name := range []string{"limit", "first", "second"} {
		n.expect(name)
	}
	n.awaitClean()
}

func TestPodsWaitWhileTheDaemonWaitsForTheDriver(t *testing.T) {
	t.Parallel()
	c, n := withBothOffers(t)
	n.StopDaemon()
	hidden := filepath.Join(n.Sim.Root(), "hidden")
	lab.Check(t, os.Rename(n.Driver("libnvidia-ml.so.1"), hidden))
	n.Daemon = lab.Start(t, n.CLI("daemon"))
	lab.Await(t, "the daemon to wait", func() bool {
		said, _ := n.CLI("status").CombinedOutput() // it fails
		return strings.Contains(string(said), "as soon as NVIDIA's driver is loaded")
	})

	c.run("claim", draRequest("memory: 2Gi"))
	n.create(newPod("limit", container("main", idle).limit(memoryGiB, 2)))
	lab.Await(t, "kubelet to admit both", func() bool { return n.pod("claim").Status.StartTime != nil && n.pod("limit").Status.StartTime != nil })
	lab.Check(t, os.Rename(hidden, n.Driver("libnvidia-ml.so.1")))
	n.awaitRunning("claim", "limit")
	n.AwaitShares(2)
}
