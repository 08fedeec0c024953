package kube_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// engines say whether a container's reason for waiting leaves its step alive, as each engine's source does. None ends a step
// for being unschedulable. Pachyderm shows that as CRASHING, until its workers are up.
var engines = map[string]func(reason string) bool{
	// demystifyPendingHelper, in flytek8s/pod_helper.go. Any other reason fails at once, or after a grace period.
	"Flyte": func(reason string) bool {
		return slices.Contains([]string{"ContainerCreating", "PodInitializing", "ErrImagePull"}, reason)
	},
	// updateIncompleteTaskRunStatus, in pkg/pod/status.go.
	"Tekton": func(reason string) bool { return reason != "CreateContainerConfigError" },
	// getPendingReason, in workflow/controller/operator.go, only shows the reason. A pod that fails ends the step.
	"Argo": func(string) bool { return true },
	// failures, in pps/server.
	"Pachyderm": func(reason string) bool { return reason != "InvalidImageName" && reason != "ErrImagePull" },
}

func TestStepsThatWaitShowOnlyStatesThatTheirEnginesTakeForWaiting(t *testing.T) {
	t.Parallel()
	s, _ := withNRI(t, offerMemory+"slices = 4\n[gpu.1]\noffer = \"slices\"\n", lab.KubeOptions{})
	s.awaitAllocatable(memoryGiB, 15)
	s.awaitAllocatable(nvidiaGPU, 4)
	jobs := probe.Start(t, s.Exec(lab.Request{"memory": "14Gi", "gpus": "2"})).Context(0)
	lab.Await(t, "the node to publish the job", func() bool { return strings.Contains(s.node().Annotations[offerAnnotation], `"User"`) })
	watch, err := s.api.Pods(s.cluster.Namespace).Watch(t.Context(), meta.ListOptions{ResourceVersion: "0"})
	lab.Check(t, err)
	defer watch.Stop()

	var names []string
	create := func(suffix string) {
		for _, pod := range []*core.Pod{flytePod(t), tektonPod(t), argoPod(t), pachydermPod(t)} {
			pod.Name, pod.Spec.Affinity, pod.Spec.NodeSelector = pod.Name+suffix, nil, nil
			s.create(pod)
			names = append(names, pod.Name)
		}
	}
	// While our scheduler is away, they are bound, and take their turn on the node.
	create("-bound")
	s.schedule(false)
	create("")
	for _, name := range names[:4] {
		s.awaitEvent(name, "WaitingForGPU")
	}
	for _, name := range names[4:] {
		s.awaitUnschedulable(name, "nodes are available")
	}
	time.Sleep(22 * time.Second) // longer than a call of kubelet's waits
	jobs.Close()

	for left := len(names); left > 0; {
		select {
		case event := <-watch.ResultChan():
			pod := event.Object.(*core.Pod)
			for engine, waits := range engines {
				if strings.HasPrefix(pod.Name, strings.ToLower(engine)) && (pod.Status.Phase == core.PodFailed ||
					slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(c core.ContainerStatus) bool {
						return c.State.Waiting != nil && (!waits(c.State.Waiting.Reason) || c.State.Waiting.Reason == "CreateContainerConfigError")
					})) {
					t.Fatalf("%s would not wait for pod %s, whose status is %+v", engine, pod.Name, pod.Status)
				}
			}
			if i := slices.Index(names, pod.Name); i >= 0 && pod.Status.Phase == core.PodSucceeded {
				names[i], left = "", left-1
			}
		case <-time.After(lab.Patience):
			t.Fatalf("these have not ended: %q", names)
		}
	}
}
