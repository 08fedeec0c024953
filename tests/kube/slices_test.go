package kube_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestFourUnchangedPodsShareOneCardAndAFifthWaits(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4", offerQuarters, nvidiaGPU, 4)
	quarter := uint64(s.Status().GPUs[0].Usable) / 4
	names := []string{"a", "b", "c", "d"}
	for _, name := range names {
		s.create(newPod(name, container("main", idle).limit(nvidiaGPU, 1)))
	}
	s.awaitRunning(names...)
	s.create(newPod("fifth", container("main", reportGPUs).limit(nvidiaGPU, 1)))
	for _, name := range names {
		p := s.probe(name, "main")
		if total := p.MemInfo().Total; total != quarter {
			t.Errorf("pod %s sees %d bytes, want %d", name, total, quarter)
		}
		p.Fill()
		p.Refused(256 * lab.MiB)
	}
	for _, held := range s.AwaitShares(4).Shares {
		if held.GPUs[0].Compute != 25 {
			t.Errorf("%v is guaranteed %v of the card's time, want 25%%", held.Owner, held.GPUs[0].Compute)
		}
	}
	s.awaitEvent("fifth", "FailedScheduling", "Insufficient nvidia.com/gpu")
	s.expectPending("fifth")

	described := lab.Output(t, s.cluster.Kubectl("describe", "node", s.Name))
	for _, want := range []string{
		`(?s)Capacity:.*nvidia.com/gpu: +4\n.*Allocatable:.*nvidia.com/gpu: +4\n`, `nvidia.com/gpu +4 +4\n`,
		`gpu-shared.io/model=nvidia-tesla-t4\n`, `gpu-shared.io/card-memory-gib=15\n`, `gpu-shared.io/mig=unsupported\n`,
		`k8s.amazonaws.com/accelerator=nvidia-tesla-t4\n`,
	} {
		if !regexp.MustCompile(want).MatchString(described) {
			t.Errorf("the node's description lacks %q:\n%s", want, described)
		}
	}

	s.remove("a")
	s.expect("fifth", fmt.Sprint("main=", quarter/lab.MiB))
	s.remove("b", "c", "d")
	s.create(newPod("three", container("main", reportGPUs).limit(nvidiaGPU, 3)))
	s.expect("three", fmt.Sprint("main=", 3*quarter/lab.MiB))
	s.awaitClean()
}

func TestOverrunIsKilledAndShownWhileItsNeighbourFinishes(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4", offerQuarters, nvidiaGPU, 4)
	s.create(newPod("neighbour", container("main", "until test -e /tmp/done; do sleep 0.1; done").limit(nvidiaGPU, 1)))
	s.awaitRunning("neighbour")
	neighbour := s.probe("neighbour", "main")
	held := neighbour.Alloc(3 * lab.GiB)

	s.create(step("greedy", container("main", overrun).limit(nvidiaGPU, 1)))
	pod := s.awaitPhase("greedy", core.PodFailed)
	if said := lastWords(pod); pod.Status.ContainerStatuses[0].State.Terminated.ExitCode != 137 || !strings.HasPrefix(said["main"], "GPUMemoryKill: ") || said["wait"] != "" {
		t.Errorf("its containers said %q, want a kill of main with the reason", said)
	}
	s.awaitEvent("greedy", "GPUMemoryKill")
	if described := lab.Output(t, s.cluster.Kubectl("describe", "pod", "greedy")); !strings.Contains(described, "container main: ") {
		t.Errorf("the pod's description lacks the kill:\n%s", described)
	}

	neighbour.Free(held)
	neighbour.Alloc(3 * lab.GiB)
	neighbour.Close()
	lab.Output(t, s.cluster.Exec("neighbour", "main", "sh", "-c", "(sleep 0.2; touch /tmp/done) >/dev/null 2>&1 &"))
	s.expect("neighbour")
	s.awaitClean()
}

func TestEachCardIsOfferedOneWay(t *testing.T) {
	t.Parallel()
	config := offerQuarters + "slice-resource = \"example.com/gpu\"\n[gpu.1]\noffer = \"memory-gib\"\n[gpu.2]\noffer = \"none\"\n[gpu.3]\noffer = \"none\"\n"
	s := withPlugin(t, "p4,rtx2080ti,t4,t4", config, "example.com/gpu", 4)
	s.awaitAllocatable(memoryGiB, 10)
	const model = "nvidia-smi --query-gpu=name --format=csv,noheader >/dev/termination-log"
	s.create(newPod("pod", container("slice", model).limit("example.com/gpu", 1), container("memory", model).limit(memoryGiB, 1)))
	s.expect("pod", "slice=Tesla P4", "memory=NVIDIA GeForce RTX 2080 Ti")
}

func TestAllocationOnAPartitionedCardIsAPartition(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "a100+mig", offerMemory, memoryGiB, 39)
	s.create(newPod("pod", container("main", idle).limit(memoryGiB, 9)))
	s.awaitRunning("pod")
	held := s.AwaitShares(1).Shares[0]
	if total := s.probe("pod", "main").MemInfo().Total; !held.Partitioned() || total < 9*lab.GiB || total > 10*lab.GiB {
		t.Errorf("it has %+v and sees %d bytes, want a partition of 10 GB", held.GPUs, total)
	}
	if labels := s.node().Labels; labels["gpu-shared.io/mig"] != "enabled" || labels["k8s.amazonaws.com/accelerator"] != "nvidia-tesla-a100" {
		t.Errorf("the node's labels are %v", labels)
	}
}
