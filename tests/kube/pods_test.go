package kube_test

import (
	"context"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	idle = "trap exit TERM; sleep inf & wait"
	// reportGPUs leaves a line for each GPU, with its total in MiB, or "none".
	reportGPUs = `{ test -e /dev/nvidiactl && nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits ||
		{ ls /dev/nvidia* /.gpu-shared 2>/dev/null; echo none; }; } >/dev/termination-log`
)

// overrun goes around the intercept library for 6Gi, so that only the watchdog is left.
var overrun = fmt.Sprintf(`probe "driver /.gpu-shared/driver/libcuda.so" "context 0" "alloc %d" wait`, 6*lab.GiB)

// box is a container that runs a script.
type box struct {
	core.Container
}

func container(name, script string) box {
	return box{core.Container{Name: name, Image: lab.PodImage, Command: []string{"/bin/sh", "-c", script}}}
}

func (b box) limit(name string, count int64) box {
	b.Resources.Limits = core.ResourceList{core.ResourceName(name): *resource.NewQuantity(count, resource.DecimalSI)}
	return b
}

func (b box) env(variables ...string) box {
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		b.Env = append(slices.Clip(b.Env), core.EnvVar{Name: name, Value: value})
	}
	return b
}

// newPod never restarts a container, so any failure to start one shows. Those named init… are init containers.
func newPod(name string, boxes ...box) *core.Pod {
	pod := &core.Pod{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: core.PodSpec{
		RestartPolicy: core.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(1)), AutomountServiceAccountToken: new(false),
	}}
	for _, b := range boxes {
		if strings.HasPrefix(b.Name, "init") {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, b.Container)
		} else {
			pod.Spec.Containers = append(pod.Spec.Containers, b.Container)
		}
	}
	return pod
}

// underClass gives a pod our runtime class, and a request as its annotations.
func underClass(pod *core.Pod, request lab.Request) *core.Pod {
	pod.Spec.RuntimeClassName = new("gpu-shared")
	return annotated(pod, request.Annotations()...)
}

func annotated(pod *core.Pod, annotations ...string) *core.Pod {
	for _, annotation := range annotations {
		name, value, _ := strings.Cut(annotation, "=")
		meta.SetMetaDataAnnotation(&pod.ObjectMeta, name, value)
	}
	return pod
}

func (s *site) create(pods ...*core.Pod) {
	s.t.Helper()
	for _, pod := range pods {
		_, err := s.api.Pods(s.cluster.Namespace).Create(context.Background(), pod, meta.CreateOptions{})
		lab.Check(s.t, err)
	}
}

func (s *site) remove(names ...string) {
	s.t.Helper()
	for _, name := range names {
		lab.Check(s.t, s.api.Pods(s.cluster.Namespace).Delete(context.Background(), name, meta.DeleteOptions{}))
	}
}

func (s *site) pod(name string) *core.Pod {
	s.t.Helper()
	pod, err := s.api.Pods(s.cluster.Namespace).Get(context.Background(), name, meta.GetOptions{})
	lab.Check(s.t, err)
	return pod
}

// awaitPhase ends the test at once if the pod fails instead.
func (s *site) awaitPhase(name string, phase core.PodPhase) (pod *core.Pod) {
	s.t.Helper()
	lab.Await(s.t, fmt.Sprintf("pod %s to be %s", name, phase), func() bool {
		s.t.Helper()
		if pod = s.pod(name); pod.Status.Phase == core.PodFailed && phase != core.PodFailed {
			s.t.Fatalf("pod %s failed: %s %s %v", name, pod.Status.Reason, pod.Status.Message, lastWords(pod))
		}
		return pod.Status.Phase == phase
	})
	return pod
}

func (s *site) awaitRunning(names ...string) {
	s.t.Helper()
	for _, name := range names {
		s.awaitPhase(name, core.PodRunning)
	}
}

// lastWords gives the termination message of each container that has ended, on one line.
func lastWords(pod *core.Pod) map[string]string {
	words := map[string]string{}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if ended := c.State.Terminated; ended != nil {
			words[c.Name] = strings.Join(strings.Fields(ended.Message), " ")
		}
	}
	return words
}

// expect waits until a pod has succeeded, and checks what its containers said, given as NAME=WORDS.
func (s *site) expect(name string, said ...string) {
	s.t.Helper()
	got := lastWords(s.awaitPhase(name, core.PodSucceeded))
	for _, pair := range said {
		if container, want, _ := strings.Cut(pair, "="); got[container] != want {
			s.t.Errorf("container %s of pod %s said %q, want %q", container, name, got[container], want)
		}
	}
}

func (s *site) expectPending(name string) {
	s.t.Helper()
	if pod := s.pod(name); pod.Status.Phase != core.PodPending {
		s.t.Fatalf("pod %s is %s, want it to wait", name, pod.Status.Phase)
	}
}

// probe runs the probe in a running container, with a context on its first GPU.
func (s *site) probe(pod, container string) *probe.Probe {
	s.t.Helper()
	return probe.Start(s.t, s.cluster.Exec(pod, container)).Context(0)
}
