package kube_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestDRASchedulerFillsCardsAndOverbooksNone(t *testing.T) {
	t.Parallel()
	if result := draSchedule(t, 3, 120); result.placed == 0 || result.placed == 120 {
		t.Errorf("%d of 120 claims were placed, so no card's limit was tried", result.placed)
	}
}

func BenchmarkDRAScheduler(b *testing.B) {
	const claims = 2000
	result := draSchedule(b, 100, claims)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(result.took.Seconds(), "s")
	b.ReportMetric(claims/result.took.Seconds(), "claims/s")
	b.ReportMetric(float64(result.placed), "placed")
	b.ReportMetric(100*result.booked, "%-of-memory-booked")
	b.ReportMetric(100*result.asked, "%-of-memory-asked")
	b.ReportMetric(float64(result.smallest)/lab.GiB, "GiB-of-smallest-pending")
	b.ReportMetric(float64(result.overbooked), "cards-overbooked")
	b.ReportMetric(float64(result.missed), "pending-that-fit")
}

// draWant is a claim for that much on each of its GPUs.
type draWant struct{ gpus, memory, compute int64 }

type draOutcome struct {
	took                       time.Duration // until the scheduler has answered every pod
	placed, overbooked, missed int
	booked, asked              float64 // of all the cards' memory
	smallest                   int64   // on each GPU, of the claims that wait
}

// draSchedule has the real scheduler place claims on nodes that have the slices of our driver, and no kubelet.
func draSchedule(t testing.TB, nodes, claims int) draOutcome {
	c := newDRACluster(t)
	c.AwaitReady()
	// Of every ten nodes, five have T4s, four have RTX 6000s, and one has A30s in MIG mode.
	kinds, published := []string{"t4", "rtx6000", "a30+mig", "t4", "rtx6000", "t4", "rtx6000", "t4", "rtx6000", "t4"}, map[string][]resourceapi.ResourceSlice{}
	var all []resourceapi.ResourceSlice
	for i := range nodes {
		name, kind := c.addBareNode(i), kinds[i%len(kinds)]
		if published[kind] == nil {
			published[kind] = c.publish(name, kind)
		} else {
			c.copySlices(published[kind], name)
		}
		all = append(all, c.slicesOf(name)...)
	}

	random, wants := rand.New(rand.NewPCG(9, 9)), map[string]draWant{}
	pick := func(choices ...int64) int64 { return choices[random.IntN(len(choices))] }
	pods := c.watchPods()
	start := time.Now()
	for i := range claims {
		name, want := fmt.Sprint("job-", i), draWant{pick(1, 1, 1, 1, 2), pick(1, 2, 4, 4, 6, 8, 10, 12, 16) * lab.GiB, pick(0, 0, 10, 30, 50)}
		wants[name] = want
		capacity := fmt.Sprintf("memory: %d, compute: %d", want.memory, want.compute)
		if want.gpus > 1 {
			c.run(name, draRequests(int(want.gpus), capacity))
		} else {
			c.run(name, draRequest(capacity))
		}
	}
	// The whole may take longer than lab.Patience, but no one pod should.
	for i := range claims {
		lab.Await(t, "the scheduler's answer", func() bool {
			pod, ok, _ := pods.GetByKey(fmt.Sprint(c.Namespace, "/job-", i))
			return ok && (pod.(*core.Pod).Spec.NodeName != "" || draTurnedDown(pod.(*core.Pod)))
		})
	}
	took := time.Since(start)

	// A pod that was turned down while others were being bound gets another try.
	outcome := draAudit(all, c.claims(), wants)
	for deadline := time.Now().Add(lab.Patience); outcome.missed > 0 && time.Now().Before(deadline); {
		time.Sleep(time.Second)
		outcome = draAudit(all, c.claims(), wants)
	}
	if outcome.overbooked > 0 || outcome.missed > 0 {
		t.Errorf("%d cards are overbooked, and %d claims wait though they fit", outcome.overbooked, outcome.missed)
	}
	outcome.took = took
	return outcome
}

func (c *draCluster) addBareNode(number int) string {
	room := core.ResourceList{"cpu": resource.MustParse("64"), "memory": resource.MustParse("512Gi"), "pods": resource.MustParse("110")}
	node, err := c.core.Nodes().Create(c.t.Context(), &core.Node{
		ObjectMeta: meta.ObjectMeta{Name: fmt.Sprint(c.Namespace, "-", number), Labels: map[string]string{lab.TestLabel: c.Namespace}},
		Status:     core.NodeStatus{Capacity: room, Allocatable: room},
	}, meta.CreateOptions{})
	lab.Check(c.t, err)
	c.t.Cleanup(func() { lab.Check(c.t, c.core.Nodes().Delete(context.Background(), node.Name, meta.DeleteOptions{})) })
	return node.Name
}

// publish runs the daemon and the driver on eight cards of a model, until they have made their slices.
func (c *draCluster) publish(name, model string) []resourceapi.ResourceSlice {
	node, kubeletDir := lab.NewNode(c.t, fmt.Sprintf("%s,%[1]s,%[1]s,%[1]s,%[1]s,%[1]s,%[1]s,%[1]s", model)), lab.TempDir(c.t)
	node.Configure(draConfig)
	node.StartDaemon()
	lab.Check(c.t, os.Mkdir(kubeletDir+"/plugins_registry", 0o755))
	c.startDriver(node, name, kubeletDir, c.Kubeconfig).Stop(syscall.SIGTERM)
	node.StopDaemon()
	return c.slicesOf(name)
}

func (c *draCluster) copySlices(slices []resourceapi.ResourceSlice, node string) {
	for i, slice := range slices {
		slice.ObjectMeta = meta.ObjectMeta{Name: fmt.Sprint(node, "-", i)}
		slice.Spec.NodeName, slice.Spec.Pool.Name = &node, node
		_, err := c.resource.ResourceSlices().Create(c.t.Context(), &slice, meta.CreateOptions{})
		lab.Check(c.t, err)
	}
}

func (c *draCluster) watchPods() cache.Store {
	store := cache.NewStore(cache.MetaNamespaceKeyFunc)
	pods := cache.NewFilteredListWatchFromClient(c.core.RESTClient(), "pods", c.Namespace, func(*meta.ListOptions) {})
	go cache.NewReflector(pods, &core.Pod{}, store, 0).RunWithContext(c.t.Context())
	return store
}

// draCard is a card, and what the claims that were allocated asked of it.
type draCard struct {
	node                   string
	total, memory, compute int64
	slices                 map[string]int // the partitions on each, in MIG mode
	devices                []resourceapi.Device
}

// draAudit adds up the claims by what they asked for, and not by the scheduler's own sums.
func draAudit(slices []resourceapi.ResourceSlice, claims []resourceapi.ResourceClaim, wants map[string]draWant) (outcome draOutcome) {
	cards, cardOf, devices := map[string]*draCard{}, map[string]*draCard{}, map[string]resourceapi.Device{}
	for _, slice := range slices {
		for _, device := range slice.Spec.Devices {
			index := device.Attributes["index"].IntValue
			if index == nil {
				continue
			}
			node := slice.Spec.Pool.Name
			key := fmt.Sprint(node, "/", *index)
			if cards[key] == nil {
				cards[key] = &draCard{node: node, slices: map[string]int{}}
			}
			cards[key].total = max(cards[key].total, draCapacity(device, "memory"))
			cards[key].devices = append(cards[key].devices, device)
			cardOf[node+"/"+device.Name], devices[node+"/"+device.Name] = cards[key], device
		}
	}
	overbooked := map[*draCard]bool{}
	var pending []draWant
	for _, claim := range claims {
		want := wants[claim.Name]
		if claim.Status.Allocation == nil {
			pending = append(pending, want)
			continue
		}
		outcome.placed++
		for _, r := range claim.Status.Allocation.Devices.Results {
			card, device := cardOf[r.Pool+"/"+r.Device], devices[r.Pool+"/"+r.Device]
			if !card.fits(device, want) {
				overbooked[card] = true
			}
			card.memory, card.compute = card.memory+want.memory, card.compute+want.compute
			for _, taken := range device.ConsumesCounters {
				for slice := range taken.Counters {
					card.slices[slice]++
				}
			}
		}
	}
	outcome.overbooked = len(overbooked)
	var booked, total int64
	for _, card := range cards {
		booked, total = booked+card.memory, total+card.total
	}
	outcome.booked = float64(booked) / float64(total)
	outcome.asked, outcome.smallest = outcome.booked, total
	for _, want := range pending {
		outcome.asked, outcome.smallest = outcome.asked+float64(want.gpus*want.memory)/float64(total), min(outcome.smallest, want.memory)
		if draFitsSomewhere(cards, want) {
			outcome.missed++
		}
	}
	return outcome
}

func draCapacity(device resourceapi.Device, name resourceapi.QualifiedName) int64 {
	value := device.Capacity[name].Value
	return value.Value()
}

func (c *draCard) fits(device resourceapi.Device, want draWant) bool {
	if len(device.ConsumesCounters) == 0 {
		return c.memory+want.memory <= c.total && c.compute+want.compute <= 100
	}
	for slice := range device.ConsumesCounters[0].Counters {
		if c.slices[slice] > 0 {
			return false
		}
	}
	return want.gpus == 1 && want.memory <= draCapacity(device, "memory") && want.compute <= draCapacity(device, "compute")
}

func draFitsSomewhere(cards map[string]*draCard, want draWant) bool {
	fitting := map[string]int64{}
	for _, card := range cards {
		for _, device := range card.devices {
			if card.fits(device, want) {
				if fitting[card.node]++; fitting[card.node] == want.gpus {
					return true
				}
				break
			}
		}
	}
	return false
}
