package kube_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

// withStockKubelet gives two T4s under a kubelet that reports as seldom as it does by default.
func withStockKubelet(t *testing.T) *site {
	t.Helper()
	s := join(t, newNode(t, "t4,t4"), offerMemory, lab.KubeOptions{ReportEvery: 10 * time.Second})
	s.startPlugin()
	s.awaitAllocatable(memoryGiB, 30)
	return s
}

func TestFiftyPodsOfMixedSizesCompleteThroughRestarts(t *testing.T) {
	const count = 50
	s := withStockKubelet(t)
	random := rand.New(rand.NewPCG(1, 2))
	sizes := map[string]int64{}
	// On a card that is overbooked, one of them could not fill its share.
	const work = "(echo total 0; echo context 0; echo fill; sleep 0.5) | probe >/dev/termination-log"
	for i := range count {
		name := fmt.Sprint("pod", i)
		sizes[name] = []int64{1, 1, 1, 2, 2, 3, 4, 6, 10}[random.IntN(9)]
		s.create(newPod(name, container("main", work).limit(memoryGiB, sizes[name])))
	}

	daemon := client.New(s.StateDir())
	awaitDone := func(least int) {
		t.Helper()
		lab.Await(t, fmt.Sprint(least, " pods to complete"), func() bool {
			t.Helper()
			status, err := daemon.Status(context.Background())
			lab.Check(t, err)
			for _, card := range status.GPUs {
				if card.Booked > card.Usable {
					t.Fatalf("GPU %d has %v booked of %v", card.Index, card.Booked, card.Usable)
				}
			}
			return s.completed() >= least
		})
	}
	for i, restart := range []func(){
		s.restartKubelet,
		func() { s.stopPlugin(); s.awaitIdle(); s.startPlugin() },
		func() { s.KillDaemon(); s.awaitIdle(); s.StartDaemon() },
	} {
		awaitDone(5 + 10*i)
		if done := s.completed(); done == count {
			t.Fatalf("all pods were done before restart %d", i)
		}
		restart()
	}
	awaitDone(count)
	for name, size := range sizes {
		said := lastWords(s.pod(name))["main"]
		if !strings.HasPrefix(said, fmt.Sprintf("ok %d ok ok ", size*lab.GiB)) {
			t.Errorf("pod %s of %d GiB said %q", name, size, said)
		}
	}
	s.awaitClean()
}

// restartKubelet lets the starts that are under way finish first. containerd fails a container
// whose start its caller abandons, under any runtime, and with restartPolicy Never that is final.
func (s *site) restartKubelet() {
	s.t.Helper()
	s.Kubelet.Freeze(s.t)
	busy := time.Now()
	lab.Await(s.t, "containerd to be at rest", func() bool {
		if len(lab.Running("runc")) > 0 {
			busy = time.Now()
		}
		return time.Since(busy) > 3*time.Second
	})
	s.Kubelet.Restart(s.t)
}

// completed counts the pods that have succeeded, and ends the test if one has failed.
func (s *site) completed() (count int) {
	s.t.Helper()
	pods, err := s.api.Pods(s.cluster.Namespace).List(context.Background(), meta.ListOptions{FieldSelector: "status.phase!=Pending"})
	lab.Check(s.t, err)
	for _, pod := range pods.Items {
		switch pod.Status.Phase {
		case core.PodSucceeded:
			count++
		case core.PodFailed:
			s.t.Fatalf("pod %s failed: %s %s %v", pod.Name, pod.Status.Reason, pod.Status.Message, lastWords(&pod))
		}
	}
	return count
}

// awaitIdle waits until the pods that could still start have, and have left the cards.
func (s *site) awaitIdle() {
	s.t.Helper()
	lab.Await(s.t, "the cards to be idle", func() bool {
		for _, card := range s.Sim.Cards() {
			if len(card.Processes) > 0 {
				return false
			}
		}
		return true
	})
}

func TestCrashedPluginTakesUpItsPodsAgain(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	holder := container("main", idle).limit(memoryGiB, 10)
	s.create(newPod("stays", holder), newPod("goes", holder))
	s.awaitRunning("stays", "goes")
	stays := s.probe("stays", "main")
	s.create(newPod("waits", container("main", reportGPUs).limit(memoryGiB, 8)))
	s.awaitEvent("waits", "WaitingForGPU")

	s.plugin.Stop(syscall.SIGKILL)
	lab.Output(t, s.cluster.Kubectl("delete", "pod", "goes"))
	s.startPlugin()
	s.expect("waits", "main=8192")
	stays.Alloc(9 * lab.GiB)
	stays.Refused(1 * lab.GiB)
	s.remove("stays")
	s.awaitClean()
}
