package kube_test

import (
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestInitContainersTakeTurnsAtACard(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4", offerMemory, memoryGiB, 15)
	step := func(name string, gib int64) box {
		return container(name, `probe "context 0" fill | grep -c ok | grep -q 2 && `+reportGPUs).limit(memoryGiB, gib)
	}
	s.create(newPod("pod", step("init1", 10), step("init2", 10), step("init3", 10), step("init4", 12),
		step("one", 7), step("two", 8), container("helper", reportGPUs)))
	s.expect("pod", "init1=10240", "init2=10240", "init3=10240", "init4=12288", "one=7168", "two=8192", "helper=none")
	s.awaitClean()
}

func TestPodCanNarrowItsAllocationAndNeverWidenIt(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory+"[defaults]\nmemory = \"1Gi\"\n", memoryGiB, 30)
	bare := container("main", reportGPUs)
	four := bare.limit(memoryGiB, 4)
	s.create(
		newPod("less", four.env("GPU_SHARED_MEMORY=3Gi")),
		underClass(newPod("noted-less", four), lab.Request{"memory": "1.5Gi"}),
		underClass(newPod("split", four), lab.Request{"gpus": "2"}),
		annotated(newPod("classless", four), "gpu-shared.io/gpus=2"),
		underClass(newPod("more", four.env("GPU_SHARED_MEMORY=12Gi", "NVIDIA_VISIBLE_DEVICES=0,1")), nil),
		underClass(newPod("noted-more", four), lab.Request{"memory": "100%"}),
		underClass(newPod("visible", bare.env("NVIDIA_VISIBLE_DEVICES=all")), nil),
		newPod("plain", bare.env("GPU_SHARED_MEMORY=2Gi", "NVIDIA_VISIBLE_DEVICES=all")),
		underClass(newPod("variable", bare.env("GPU_SHARED_MEMORY=2Gi")), nil),
	)
	for name, want := range map[string]string{
		"less": "3072", "noted-less": "1536", "split": "2048 2048", "classless": "2048 2048",
		"more": "4096", "noted-more": "4096", "visible": "none", "plain": "none",
	} {
		s.expect(name, "main="+want)
	}
	s.awaitEvent("more", "GPURequestIgnored", "12Gi", "gets the 4Gi")
	if said := lastWords(s.awaitPhase("variable", core.PodFailed))["main"]; !strings.Contains(said, "add `gpu-shared.io/memory-gib: 2`") {
		t.Errorf("a variable with no allocation was refused with %q", said)
	}
	s.awaitClean()

	s.create(
		underClass(newPod("no-limit", bare), lab.Request{"memory": "2.5Gi"}),
		underClass(newPod("uneven", bare.limit(memoryGiB, 5)), lab.Request{"gpus": "2"}),
		underClass(newPod("misspelt", four), lab.Request{"mem": "1Gi"}),
	)
	for name, words := range map[string]string{
		"no-limit": "add `gpu-shared.io/memory-gib: 3`", "uneven": "does not split evenly over 2 GPUs", "misspelt": "no such key",
	} {
		s.awaitEvent(name, words)
		s.expectPending(name)
	}
	s.AwaitShares(0)
}

func TestListedContainersDrawOnOneAllocation(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4", offerMemory, memoryGiB, 15)
	s.create(underClass(newPod(
		"pod", container("init", reportGPUs), container("first", idle),
		container("holder", idle).limit(memoryGiB, 4), container("helper", reportGPUs),
	), lab.Request{"containers": "init,first"}))
	s.awaitRunning("pod")
	s.probe("pod", "first").Alloc(3 * lab.GiB)
	holder := s.probe("pod", "holder")
	holder.Refused(1 * lab.GiB)
	holder.Alloc(256 * lab.MiB)
	if booked := s.AwaitShares(1).GPUs[0].Booked; booked != 4*lab.GiB {
		t.Errorf("%v is booked, want 4Gi", booked)
	}
	lab.Await(t, "the helper to end", func() bool { return lastWords(s.pod("pod"))["helper"] != "" })
	if said := lastWords(s.pod("pod")); said["init"] != "4096" || said["helper"] != "none" {
		t.Errorf("the containers said %v, want the GPU in init and not in helper", said)
	}
	s.remove("pod")
	s.awaitClean()
}
