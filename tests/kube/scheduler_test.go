package kube_test

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

func TestPodGoesOnlyWhereACardHasRoom(t *testing.T) {
	t.Parallel()
	a := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	b := a.another("t4,t4", offerMemory, memoryGiB, 30)
	large := a.another("rtx6000", offerMemory, memoryGiB, 23)
	scheduler := a.schedule(false)

	a.create(gibPod("s1", 1), gibPod("s2", 1), gibPod("s3", 1))
	a.awaitRunning("s1", "s2", "s3")
	if !slices.ContainsFunc(slices.Concat(a.Status().GPUs, b.Status().GPUs), func(c client.GPUStatus) bool { return c.Booked == 3*share.GiB }) {
		t.Errorf("the small pods are not on one card")
	}
	a.remove("s1", "s2", "s3")

	a.cluster.Apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: big}, spec: {replicas: 2, selector: {matchLabels: {app: big}}, template: {metadata: {labels: {app: big}},
  spec: {containers: [{name: main, image: %q, command: [sh, -c, %q], resources: {limits: {%s: 20}}}]}}}}`, lab.PodImage, idle, memoryGiB))
	large.AwaitShares(1)

	// The first node has 7 free on each card, and the second 13 on one.
	a.create(on(a, gibPod("a1", 8)), on(a, gibPod("a2", 8)), on(b, gibPod("b1", 15)), on(b, gibPod("b2", 2)))
	a.awaitRunning("a1", "a2", "b1", "b2")
	scheduler.kill()
	scheduler.start()
	a.create(gibPod("ten", 10))
	if node := a.awaitPhase("ten", core.PodRunning).Spec.NodeName; node != b.Name {
		t.Errorf("the pod of 10 runs on %s", node)
	}
	a.create(gibPod("eight", 8))
	a.awaitUnschedulable("eight", "1 no GPU has room for 8Gi")
	a.remove("a1")
	a.awaitRunning("eight")

	pods, err := a.api.Pods(a.cluster.Namespace).List(t.Context(), meta.ListOptions{LabelSelector: "app=big"})
	lab.Check(t, err)
	var states []string
	for _, pod := range pods.Items {
		states = append(states, string(pod.Status.Phase)+" "+pod.Spec.NodeName)
	}
	if slices.Sort(states); !slices.Equal(states, []string{"Pending ", "Running " + large.Name}) {
		t.Errorf("the Deployment's pods are %q", states)
	}
}

func TestSchedulerCountsWhatItDidNotPlace(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4,a100+mig", offerMemory+parkingConfig, memoryGiB, 69)
	s.create(gibPod("stock", 9, "GPU_SHARED_DEVICES=0"))
	s.awaitRunning("stock")
	job := probe.Start(t, s.Exec(lab.Request{"memory": "9Gi", "devices": "1"})).Context(0)
	lab.Await(t, "the node to publish both", func() bool { return strings.Count(s.node().Annotations[offerAnnotation], `"User"`) == 2 })
	s.schedule(false)

	s.create(gibPod("half1", 19), gibPod("half2", 19))
	s.awaitRunning("half1", "half2")
	s.create(newPod("steps", container("init", reportGPUs).limit(memoryGiB, 8), container("main", idle).limit(memoryGiB, 7)))
	s.awaitUnschedulable("steps", "no GPU has room for 7Gi")
	job.Close()
	s.awaitRunning("steps")
	s.remove("steps")

	s.checkParking(sized("notebook", idle, 9), sized("other", reportGPUs, 8))
}

func TestVulkanInAPodSeesItsCap(t *testing.T) {
	t.Parallel()
	s := join(t, lab.NewNode(t, "t4", lab.WithVulkan(t)), offerMemory, lab.KubeOptions{})
	s.startPlugin()
	s.awaitAllocatable(memoryGiB, 15)
	tool := lab.Tool(t, "vulkan")
	pod := newPod("vulkan", container("main", tool+"/bin/vulkaninfo | grep -A1 -F 'memoryHeaps[0]' | awk '/size/ {print $3}' >/dev/termination-log").
		limit(memoryGiB, 2).env("SIMGPU_SOFTWARE_DRIVER="+tool+"/lib/libvulkan_lvp.so"))
	pod.Spec.Volumes = []core.Volume{{Name: "tool", VolumeSource: core.VolumeSource{HostPath: &core.HostPathVolumeSource{Path: tool}}}}
	pod.Spec.Containers[0].VolumeMounts = []core.VolumeMount{{Name: "tool", MountPath: tool}}
	s.create(pod)
	s.expect("vulkan", fmt.Sprint("main=", 2*lab.GiB))
}

func TestPodWaitsForACordonedCardOfItsModel(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,rtx6000", offerMemory, memoryGiB, 38)
	s.schedule(false)
	lab.Output(t, s.CLI("cordon", "1", "--reason", "new fan"))
	s.awaitAllocatable(memoryGiB, 15)
	s.awaitEvent(s.Name, "GPUCordoned", "new fan")
	lab.Await(t, "the node to publish it", func() bool { return strings.Contains(s.node().Annotations[offerAnnotation], "cordoned") })
	s.create(gibPod("picky", 4, "GPU_SHARED_DEVICES=RTX 6000"), gibPod("any", 4))
	s.awaitRunning("any")
	s.awaitUnschedulable("picky", "no GPU has room")
	lab.Output(t, s.CLI("uncordon", "1"))
	s.awaitRunning("picky")
	if cards := s.Status().GPUs; cards[0].Booked != 4*share.GiB || cards[1].Booked != 4*share.GiB {
		t.Errorf("the cards are %+v", cards)
	}
}

func TestNamespaceOverItsQuotaHoldsNothingAndSlipsAreRefusedAtOnce(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory+"[kubernetes.priority-classes]\ninference = \"high\"\n[quota]\nmemory = \"12Gi\"\n[max]\nmemory = \"10Gi\"\n", memoryGiB, 30)
	s.schedule(false)
	s.cluster.Apply(inferenceClass)
	s.create(urgent(annotated(gibPod("first", 10), "gpu-shared.io/priority=high")))
	s.awaitRunning("first")
	s.create(gibPod("second", 10), newPod("plain", container("main", "true")))
	s.awaitUnschedulable("second", "quota")
	if name := s.pod("plain").Spec.SchedulerName; name != core.DefaultSchedulerName {
		t.Errorf("a pod with no GPU was sent to %s", name)
	}

	for words, pod := range map[string]*core.Pod{
		"max.memory":                        gibPod("p", 11),
		"allows 10Gi":                       gibPod("p", 24),
		"no such key":                       annotated(gibPod("p", 1), "gpu-shared.io/mem=1Gi"),
		"ours are written like":             annotated(newPod("p", container("main", idle)), "gpushared.io/memory=1Gi"),
		"did you mean GPU_SHARED_MEMORY":    gibPod("p", 1, "GPU_SHARED_MEMROY=1Gi"),
		"does not split evenly":             annotated(gibPod("p", 5), "gpu-shared.io/gpus=2"),
		"only through its PriorityClass":    annotated(gibPod("p", 1), "gpu-shared.io/priority=high"),
		"add `gpu-shared.io/memory-gib: 3`": annotated(newPod("p", container("main", idle)), "gpu-shared.io/memory=3Gi"),
	} {
		_, err := s.api.Pods(s.cluster.Namespace).Create(t.Context(), pod, meta.CreateOptions{})
		lab.CheckHas(t, fmt.Sprint(err), words)
	}
	apply := func(kind, annotations string) *exec.Cmd {
		cmd := s.cluster.Kubectl("apply", "--dry-run=server", "--filename=-")
		spec := fmt.Sprintf("{template: {metadata: {annotations: {%s}}, spec: {nodeSelector: {%s: %s}, restartPolicy: Never, containers: [{name: main, image: x, resources: {limits: {%s: 2}}}]}}}",
			annotations, lab.TestLabel, s.cluster.Namespace, memoryGiB)
		if kind == "CronJob" {
			spec = "{schedule: '@daily', jobTemplate: {spec: " + spec + "}}"
		}
		cmd.Stdin = strings.NewReader("{apiVersion: batch/v1, kind: " + kind + ", metadata: {name: j}, spec: " + spec + "}")
		return cmd
	}
	lab.Fails(t, apply("Job", "gpu-shared.io/computer: '5'"), "no such key")
	lab.Fails(t, apply("CronJob", "gpu-shared.io/computer: '5'"), "no such key")
	said, err := apply("Job", "gpu-shared.io/memory: 3Gi").CombinedOutput()
	lab.Check(t, err)
	lab.CheckHas(t, string(said), "Warning", "gets the 2Gi")

	// The node itself refuses a pod that has gone around the webhook.
	around := annotated(gibPod("around", 1), "gpu-shared.io/priority=high")
	around.Spec.SchedulerName, around.Spec.NodeName = "another", s.Name
	s.create(around)
	s.awaitEvent("around", "only through its PriorityClass")
	s.remove("first")
	s.awaitRunning("second")
}

func TestSlicesAreDistinctCardsWhereANodeHasThem(t *testing.T) {
	t.Parallel()
	one := withPlugin(t, "t4", offerQuarters, nvidiaGPU, 4)
	one.another("t4,t4", offerQuarters, nvidiaGPU, 8)
	one.schedule(false)
	two := container("main", reportGPUs).limit(nvidiaGPU, 2)
	one.create(newPod("anywhere", two), on(one, newPod("here", two)), newPod("joined", two.env("GPU_SHARED_GPUS=1")))
	one.expect("anywhere", "main=3984 3984")
	one.expect("here", "main=7968")
	one.awaitEvent("here", "GPURequestIgnored", "sees 1, with 2 slices")
	one.expect("joined", "main=7968")
}
