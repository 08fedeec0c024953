package kube_test

import (
	"encoding/json"
	"testing"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func (s *site) checkKept(names ...string) {
	s.t.Helper()
	for _, name := range names {
		if s.pod(name).DeletionTimestamp != nil {
			s.t.Errorf("pod %s was evicted", name)
		}
	}
}

func TestUrgentPodHasRoomMadeOnOneCardAsBudgetsAllow(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	s.schedule(true)
	s.cluster.Apply(inferenceClass)
	s.cluster.Apply("{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: kept}, spec: {minAvailable: 4, selector: {matchLabels: {kept: 'yes'}}}}")
	// The node's total is short too, and to go by that would evict from both cards.
	for _, pod := range []*core.Pod{gibPod("a", 10, "GPU_SHARED_DEVICES=0"), gibPod("b", 5, "GPU_SHARED_DEVICES=0"), gibPod("c", 7), gibPod("d", 7)} {
		pod.Labels = map[string]string{"kept": "yes"}
		s.create(pod)
		s.awaitRunning(pod.Name)
	}
	s.create(gibPod("earlier", 2), urgent(sized("urgent", reportGPUs, 9)))
	s.awaitEvent("urgent", "GPUEvictionRefused", "disruption budget")
	s.checkKept("a", "b", "c", "d")

	// kube-scheduler takes no notice of this change.
	lab.Output(t, s.cluster.Kubectl("delete", "pdb", "kept"))
	s.awaitEvent("a", "GPUPreempted", "priority 1000")
	s.expect("urgent", "main=9216")
	s.checkKept("b", "c", "d")
}

func TestNobodyIsEvictedForAPodThatWouldNotStart(t *testing.T) {
	t.Parallel()
	for name, evict := range map[string]bool{"by us": true, "by kube-scheduler": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := withPlugin(t, "t4", offerMemory+"[quota]\nmemory = \"17Gi\"\n", memoryGiB, 15)
			s.schedule(evict)
			s.cluster.Apply(inferenceClass)
			s.create(gibPod("low", 8))
			s.awaitRunning("low")
			if evict {
				s.create(urgent(gibPod("over-quota", 10)))
				s.awaitUnschedulable("over-quota", "quota")
			}
			outsider := probe.Start(t, s.Command(lab.Built(t, "test/probe"))).Context(0)
			outsider.Alloc(7 * lab.GiB)
			awaitPublished := func(there bool) {
				lab.Await(t, "the outsider's memory to be published", func() bool {
					var offer struct{ Cards []client.GPUStatus }
					return json.Unmarshal([]byte(s.node().Annotations[offerAnnotation]), &offer) == nil && offer.Cards[0].Free < 9*share.GiB == there
				})
			}
			awaitPublished(true)
			s.create(urgent(gibPod("urgent", 9)))
			s.awaitUnschedulable("urgent", "nodes are available")
			s.checkKept("low")
			outsider.Close()
			if awaitPublished(false); !evict {
				s.create(urgent(gibPod("next", 9))) // kube-scheduler tries the first again only when a pod ends
			}
			lab.Await(t, "an urgent pod to have the card", func() bool {
				shares := s.Status().Shares
				return len(shares) == 1 && shares[0].Pod.Name != "low"
			})
		})
	}
}
