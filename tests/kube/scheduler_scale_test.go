package kube_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestSchedulerFillsCardsAndOverbooksNoneThoughItIsKilled(t *testing.T) {
	t.Parallel()
	if filled := fill(t, 4, 120, true); filled.booked < 0.9 {
		t.Errorf("only %.0f%% of the memory is booked", 100*filled.booked)
	}
}

// BenchmarkScheduler sets ours, which is killed and restarted on the way, against a stock kube-scheduler that sees only totals.
func BenchmarkScheduler(b *testing.B) {
	var stock float64
	b.Run("stock", func(b *testing.B) {
		stock = fill(b, 200, 5000, false).rate
		b.ReportMetric(stock, "pods/s")
	})
	b.Run("ours", func(b *testing.B) {
		filled := fill(b, 200, 5000, true)
		b.ReportMetric(filled.rate, "pods/s")
		b.ReportMetric(filled.rate/stock, "x-stock")
		b.ReportMetric(100*filled.booked, "%-of-memory-booked")
		b.ReportMetric(float64(filled.waiting), "pods-waiting")
	})
}

type filled struct {
	// rate is the pods that were bound in a second, from the scheduler's start until it had answered every pod.
	rate, booked float64
	waiting      int
}

const cardsOnANode, gibOnACard = 8, 15

// fill has more pods placed than there is room for, on nodes of eight T4s that have no kubelet.
func fill(t testing.TB, nodes, pods int, ours bool) (f filled) {
	c := newDRACluster(t)
	c.AwaitReady()
	c.addOfferingNodes(nodes)
	s := newScheduler(t, c.Cluster, false)
	random := rand.New(rand.NewPCG(9, 9))
	var creating errgroup.Group
	creating.SetLimit(8)
	for i := range pods {
		gib, gpus := []int64{1, 1, 2, 3, 4, 4, 6, 8, 10, 12}[random.IntN(10)], []int64{1, 1, 1, 1, 2}[random.IntN(5)]
		pod := gibPod(fmt.Sprint("job-", i), gib*gpus, fmt.Sprint("GPU_SHARED_GPUS=", gpus))
		pod.Spec.SchedulerName = c.Namespace
		creating.Go(func() error {
			_, err := c.core.Pods(c.Namespace).Create(t.Context(), pod, meta.CreateOptions{})
			return err
		})
	}
	lab.Check(t, creating.Wait())
	store := c.watchPods()
	await := func(count int) { // the whole may take longer than lab.Patience, but no one pod should
		for i := range count {
			lab.Await(t, "the scheduler's answer", func() bool {
				pod, ok, _ := store.GetByKey(fmt.Sprint(c.Namespace, "/job-", i))
				return ok && (pod.(*core.Pod).Spec.NodeName != "" || turnedDown(pod.(*core.Pod), ""))
			})
		}
	}
	began := time.Now()
	if ours {
		s.start()
		lab.Await(t, "a quarter to be bound", func() bool { return len(boundOf(store.List())) > pods/4 })
		s.kill()
		s.start()
	} else {
		lab.WriteFile(t, s.config, "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\nprofiles: [{schedulerName: "+c.Namespace+"}]"+s.connection(), 0o644)
		startKubeScheduler(t, s.config)
	}
	await(pods)
	bound := boundOf(store.List())
	f.rate, f.waiting = float64(len(bound))/time.Since(began).Seconds(), pods-len(bound)
	if ours {
		f.booked = float64(audit(t, bound)) / float64(nodes*cardsOnANode*gibOnACard)
	}
	if f.waiting == 0 {
		t.Errorf("no pod waits, so no card's limit was tried")
	}
	return f
}

func boundOf(all []any) (bound []*core.Pod) {
	for _, pod := range all {
		if pod := pod.(*core.Pod); pod.Spec.NodeName != "" {
			bound = append(bound, pod)
		}
	}
	return bound
}

// audit adds the pods up by their limits, and not by the scheduler's own sums.
func audit(t testing.TB, bound []*core.Pod) (gib int64) {
	onCard := map[string]int64{}
	for _, pod := range bound {
		var cards struct{ Containers map[string][]string }
		lab.Check(t, json.Unmarshal([]byte(pod.Annotations["scheduler.gpu-shared.io/cards"]), &cards))
		main, uuids := pod.Spec.Containers[0], cards.Containers["main"]
		if fmt.Sprint(len(uuids)) != main.Env[0].Value || len(uuids) == 2 && uuids[0] == uuids[1] {
			t.Fatalf("pod %s has the cards %v", pod.Name, uuids)
		}
		limit := main.Resources.Limits.Name(memoryGiB, "").Value()
		for _, uuid := range uuids {
			if onCard[pod.Spec.NodeName+uuid] += limit / int64(len(uuids)); onCard[pod.Spec.NodeName+uuid] > gibOnACard {
				t.Errorf("%s of %s is overbooked", uuid, pod.Spec.NodeName)
			}
		}
		gib += limit
	}
	return gib
}

// addOfferingNodes gives each the annotation that the real plugin and daemon publish for the first.
func (c *draCluster) addOfferingNodes(count int) {
	first, node, kubeletDir := c.addBareNode(0), lab.NewNode(c.t, "t4,t4,t4,t4,t4,t4,t4,t4"), lab.TempDir(c.t)
	node.Configure(offerMemory)
	node.StartDaemon()
	lab.Check(c.t, os.Mkdir(kubeletDir+"/device-plugins", 0o755))
	plugin := lab.Start(c.t, node.Command(node.Program("gpu-shared-kubelet"), "--node-name", first, "--kubeconfig", c.Kubeconfig,
		"--kubelet-dir", kubeletDir, "--plugin-dir", kubeletDir+"/device-plugins", "--cdi-dir", node.CDIDir()))
	get := func(name string) *core.Node {
		object, err := c.core.Nodes().Get(c.t.Context(), name, meta.GetOptions{})
		lab.Check(c.t, err)
		return object
	}
	lab.Await(c.t, "the node's offer", func() bool { return get(first).Annotations[offerAnnotation] != "" })
	plugin.Stop(syscall.SIGKILL)
	node.StopDaemon()
	offer := get(first).Annotations[offerAnnotation]
	for i := range count {
		name := first
		if i > 0 {
			name = c.addBareNode(i)
		}
		object := get(name)
		meta.SetMetaDataAnnotation(&object.ObjectMeta, offerAnnotation, offer)
		object.Status.Allocatable[memoryGiB] = *resource.NewQuantity(cardsOnANode*gibOnACard, resource.DecimalSI)
		_, err := c.core.Nodes().UpdateStatus(c.t.Context(), object, meta.UpdateOptions{})
		lab.Check(c.t, err)
	}
}
