package kube_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/schedulers"
	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestAnnotationsAreOneBudgetForTheLifeOfThePod(t *testing.T) {
	t.Parallel()
	s := join(t, newNode(t, "t4"), "", lab.KubeOptions{})
	s.create(underClass(newPod("pod", container("init", reportGPUs), container("one", idle),
		container("two", idle).env("GPU_SHARED_MEMORY=15Gi")), lab.Request{"memory": "10Gi"}))
	if said := lastWords(s.awaitPhase("pod", core.PodRunning)); said["init"] != "10240" {
		t.Errorf("the init container said %q, want 10240", said["init"])
	}
	s.probe("pod", "one").Alloc(6 * lab.GiB)
	two := s.probe("pod", "two")
	two.Refused(4 * lab.GiB)
	two.Alloc(3 * lab.GiB)
	status := s.AwaitShares(1)
	if status.GPUs[0].Booked != 10*lab.GiB {
		t.Errorf("%v is booked, want 10Gi", status.GPUs[0].Booked)
	}
	sandbox := s.taskPID(status.Shares[0].Owner.ID)
	for _, path := range []string{"/dev/nvidiactl", "/.gpu-shared"} {
		if _, err := os.Stat(fmt.Sprintf("/proc/%s/root%s", sandbox, path)); !os.IsNotExist(err) {
			t.Errorf("the pause container has %s (%v)", path, err)
		}
	}

	report := container("main", reportGPUs)
	s.create(
		underClass(newPod("late", report), lab.Request{"memory": "8Gi"}),
		underClass(newPod("listed", report, container("helper", reportGPUs).env("NVIDIA_VISIBLE_DEVICES=all")),
			lab.Request{"memory": "2Gi", "containers": "main"}),
		annotated(newPod("classless", report), "gpu-shared.io/memory=2Gi"),
	)
	s.expect("listed", "main=2048", "helper=none")
	s.expect("classless", "main=none")
	s.awaitEvent("late", "FailedCreatePodSandBox", "no GPU has 8Gi free")
	s.expectPending("late")
	s.remove("pod")
	s.expect("late", "main=8192")
	s.awaitClean()
}

func (s *site) taskPID(id string) string {
	s.t.Helper()
	for line := range strings.Lines(lab.Output(s.t, s.Ctr("tasks", "list"))) {
		if fields := strings.Fields(line); fields[0] == id {
			return fields[1]
		}
	}
	s.t.Fatalf("containerd has no task %s", id)
	return ""
}

// The variables and annotations are those that each scheduler and its own device plugin set.
func TestOtherSchedulersLimitsAreEnforced(t *testing.T) {
	t.Parallel()
	s := join(t, newNode(t, "t4,t4"), "[schedulers]\nenforce = [\"volcano\", \"kai\", \"alibaba\", \"clearml\"]\n",
		lab.KubeOptions{DefaultRuntime: true, PodAnnotations: schedulers.PodAnnotations})
	cards := s.Status().GPUs
	given := func(cards string, env ...string) box {
		return container("main", reportGPUs).env("NVIDIA_VISIBLE_DEVICES=" + cards).env(env...)
	}
	helper := container("helper", reportGPUs)
	s.create(
		annotated(newPod("volcano", given("0", "VOLCANO_GPU_ALLOCATED=1024"), helper), "volcano.sh/gpu-index=0"),
		volcanoVGPUPod(t, cards),
		annotated(newPod("kai", given(cards[1].UUID, "GPU_PORTION=0.13"), helper), "gpu-memory=2000"),
		newPod("alibaba", given("0", "ALIYUN_COM_GPU_MEM_IDX=0", "ALIYUN_COM_GPU_MEM_CONTAINER=4", "ALIYUN_COM_GPU_MEM_DEV=16")),
		newPod("clearml", given("1", "CLEARML_AGENT_GPU_FRACTIONS=0.25")),
		newPod("not-turned-on", given("1", "NVIDIA_GPU_MEMORY_LIMIT=1024")),
	)
	quarter := fmt.Sprint("main=", int64(cards[0].Usable)/4/lab.MiB)
	s.expect("volcano", "main=1024", "helper=none")
	s.expect("volcano-vgpu-job", "main=3000 3000")
	s.expect("kai", "main=2000", "helper=none")
	s.expect("alibaba", quarter)
	s.expect("clearml", quarter)
	s.expect("not-turned-on", "main=16384") // an auto share
	s.awaitClean()

	// A scheduler that shares out the card's total has room for both halves.
	half := given("0", fmt.Sprint("VOLCANO_GPU_ALLOCATED=", int64(cards[0].Total)/2/lab.MiB))
	first := half
	first.Command = container("", idle).Command
	s.create(newPod("first", first))
	s.awaitRunning("first")
	s.create(newPod("second", half))
	s.expect("second", fmt.Sprint("main=", int64(cards[0].Usable-cards[0].Total/2)/lab.MiB))
	s.probe("first", "main").Refused(uint64(cards[0].Total) / 2)
}
