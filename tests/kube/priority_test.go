package kube_test

import (
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
)

const (
	priorityConfig = "[kubernetes.priority-classes]\ninference = \"high\"\n[max]\npriority = \"normal\"\n"
	inferenceClass = "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: inference}, value: 1000}"
)

func TestPodsHavePrioritiesLimitsAndTheirNamespacesQuota(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4", offerMemory+priorityConfig+"[quota]\nmemory = \"4Gi\"\n", memoryGiB, 15)
	s.cluster.Apply(inferenceClass)
	pod := func(name string) box { return container(name, idle).limit(memoryGiB, 2) }
	service := newPod("service", pod("main"))
	service.Spec.PriorityClassName = "inference"
	s.create(service)
	s.awaitRunning("service")
	s.create(underClass(newPod("batch", pod("main")), lab.Request{"priority": "low", "name": "sweep", "memory-limit": "8Gi"}))
	s.awaitRunning("batch")
	if shares := s.Status().Shares; shares[0].Priority != share.PriorityHigh || shares[0].User != s.cluster.Namespace ||
		shares[1].Priority != share.PriorityLow || shares[1].Owner.Name != "sweep" {
		t.Errorf("the shares are %+v", shares)
	}
	borrower := s.probe("batch", "main").Context(0)
	borrower.Alloc(6 * lab.GiB)
	borrower.Close()
	lab.Fails(t, s.CLI("stop", "sweep"), "kubectl delete pod")

	s.create(newPod("third", pod("main")))
	s.awaitEvent("third", "WaitingForGPU", "has a quota of 4Gi")
	s.remove("batch")
	s.awaitRunning("third")
}

func TestDRAClaimHasItsLimitAndItsPodsClassAndAnnotations(t *testing.T) {
	t.Parallel()
	c, n := joinDRA(t, lab.NewNode(t, "t4"), draConfig+priorityConfig, lab.KubeOptions{})
	c.Apply(inferenceClass)
	c.claim("service", `{requests: [{name: gpu, exactly: {deviceClassName: gpu-shared.io, capacity: {requests: {memory: 1Gi}}}}],
		config: [{opaque: {driver: gpu-shared.io, parameters: {memory-limit: 4Gi}}}]}`)
	pod := draPod("service", idle, "service")
	pod.Spec.PriorityClassName = "inference"
	c.claim("lowered", draRequest("memory: 4Gi"))
	n.create(pod, annotated(draPod("lowered", idle, "lowered"), "gpu-shared.io/memory=2Gi", "gpu-shared.io/compute-limit=40", "gpu-shared.io/gpus=2"))
	n.awaitRunning("lowered")
	if s := n.shareOf("lowered"); s.GPUs[0].Cap != 2*share.GiB || s.ComputeLimit != 40 {
		t.Errorf("the annotations gave %+v", s.Share)
	}
	n.awaitEvent("lowered", "GPURequestIgnored", "gpus")
	n.awaitRunning("service")
	if s := n.shareOf("service"); s.Priority != share.PriorityHigh || s.User != n.cluster.Namespace || s.GPUs[0].Limit != 4*share.GiB {
		t.Errorf("the share is %+v", s.Share)
	}
}
