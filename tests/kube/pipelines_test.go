package kube_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/unixhttp"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

// step has the containers of Argo's pods. Only main has a GPU.
func step(name string, main box) *core.Pod {
	return newPod(name, container("init", "true"), container("wait", "true"), main)
}

func sized(name, script string, gib int64) *core.Pod {
	return step(name, container("main", script).limit(memoryGiB, gib))
}

// awaitStep waits for main, as a pod is Running once any container has started.
func (s *site) awaitStep(names ...string) {
	s.t.Helper()
	for _, name := range names {
		lab.Await(s.t, name+"'s main to run", func() bool {
			return slices.ContainsFunc(s.awaitPhase(name, core.PodRunning).Status.ContainerStatuses, func(c core.ContainerStatus) bool {
				return c.Name == "main" && c.State.Running != nil
			})
		})
	}
}

func (s *site) metrics() string {
	s.t.Helper()
	_, body, err := unixhttp.Do(s.t.Context(), time.Minute, layout.Socket(s.StateDir()), "GET", "/metrics", nil)
	lab.Check(s.t, err)
	return string(body)
}

func TestStepsArePackedAndOneThatCanNeverFitBlocksNobody(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	s.create(sized("huge", reportGPUs, 24))
	lab.CheckHas(t, s.awaitPhase("huge", core.PodFailed).Status.Message, "the largest here holds 15", "GPU_SHARED_GPUS")

	s.create(sized("a", idle, 1), sized("b", idle, 1))
	s.awaitStep("a", "b")
	s.create(sized("whole", reportGPUs, 15))
	s.expect("whole", "main=15360")
	lab.CheckHas(t, s.metrics(), fmt.Sprintf(`namespace=%q,pod="a",container="main"`, s.cluster.Namespace))
}

func TestStepsVariablesTakeEffectOrAnEventSaysWhyNot(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory, memoryGiB, 30)
	s.cluster.Apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: terms}, data: {GPU_SHARED_GPUS: '2'}}")
	fromMap := func(gib int64) box {
		b := container("main", reportGPUs).limit(memoryGiB, gib)
		b.EnvFrom = []core.EnvFromSource{{ConfigMapRef: &core.ConfigMapEnvSource{LocalObjectReference: core.LocalObjectReference{Name: "terms"}}}}
		return b
	}
	s.create(step("large", fromMap(24)))
	lab.CheckHas(t, s.awaitPhase("large", core.PodFailed).Status.Message, "not envFrom")
	s.create(
		step("reference", container("main", reportGPUs).limit(memoryGiB, 24).env("N=2", "GPU_SHARED_GPUS=$(N)")),
		underClass(step("no-gpu", container("main", reportGPUs)), lab.Request{"compute-limit": "50"}),
	)
	s.expect("reference", "main=12288 12288")
	s.expect("no-gpu", "main=none")
	s.create(step("small", fromMap(4)))
	s.expect("small", "main=4096")
	s.awaitEvent("small", "GPUWarning", "GPU_SHARED_GPUS", "envFrom")
}

func urgent(pod *core.Pod) *core.Pod {
	pod.Spec.PriorityClassName = "inference"
	return pod
}

func TestWaitingStepsAreShownAndServedByPriority(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4,t4", offerMemory, memoryGiB, 45)
	s.cluster.Apply(inferenceClass)
	s.create(sized("a", idle, 9), sized("b", idle, 9), sized("c", idle, 9))
	s.awaitStep("a", "b", "c")
	s.create(sized("early", reportGPUs, 8))
	s.awaitEvent("early", "WaitingForGPU", "no GPU has 8Gi free", "GPU 0", "GPU 1")
	s.create(urgent(sized("urgent", idle, 8)))
	lab.Await(t, "both to be shown", func() bool { return len(s.Status().Queue) == 2 })
	if status := lab.Output(t, s.CLI("status")); strings.Index(status, "urgent") > strings.Index(status, "early") || !strings.Contains(status, "urgent") {
		t.Errorf("the urgent pod is not first:\n%s", status)
	}
	lab.CheckHas(t, s.metrics(), "gpu_shared_queue_length 2")

	s.remove("a")
	s.awaitStep("urgent", "b", "c")
	if said := lastWords(s.pod("early")); said["main"] != "" {
		t.Errorf("the earlier pod ran first")
	}
	s.remove("urgent")
	s.expect("early", "main=8192")
	s.remove("b", "c")
	s.awaitClean()
}

const parkingConfig = "[parking]\nhost-memory = \"16Gi\"\n"

// checkParking has a pod of 9Gi, which is idle, make way for another.
func (s *site) checkParking(notebook, other *core.Pod) {
	s.t.Helper()
	s.create(annotated(notebook, "gpu-shared.io/park-after=1s"))
	s.awaitStep(notebook.Name)
	p := s.probe(notebook.Name, "main")
	held := p.Alloc(8 * lab.GiB)
	time.Sleep(1500 * time.Millisecond) // past its park-after
	s.create(other)
	s.expect(other.Name, "main=8192")
	if !slices.ContainsFunc(s.Status().Shares, func(held client.ShareStatus) bool { return held.State == client.StateParked }) {
		s.t.Errorf("nobody is parked")
	}
	p.Refused(1 * lab.GiB)
	p.Free(held)
	p.Close()
}

func TestIdlePodIsParkedForOneThatFitsNoCard(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,t4", offerMemory+parkingConfig, memoryGiB, 30)
	s.create(sized("busy", idle, 9))
	s.checkParking(underClass(sized("notebook", idle, 9), nil), sized("other", reportGPUs, 8))
}

func TestArgoExampleRetriesOnWhatAStepSays(t *testing.T) {
	t.Parallel()
	var workflow struct {
		Spec struct {
			Templates []struct {
				RetryStrategy struct{ Expression string }
				Container     core.Container
			}
		}
	}
	decode(t, examples+"argo-retry.yaml", &workflow)
	template := workflow.Spec.Templates[0]
	rule := regexp.MustCompile(strings.Split(template.RetryStrategy.Expression, "'")[1])
	s := withPlugin(t, "t4", offerMemory, memoryGiB, 15)
	scripts := map[string]string{"killed": overrun, "refused": fmt.Sprintf(`probe "context 0" "alloc %d"; exit 1`, 5*lab.GiB), "broken": "echo a bug; kill -9 $$; exit 1"}
	for name, script := range scripts {
		main := container("main", script).limit(memoryGiB, 4)
		main.TerminationMessagePolicy = template.Container.TerminationMessagePolicy
		s.create(step(name, main))
	}
	for name := range scripts {
		if said := lastWords(s.awaitPhase(name, core.PodFailed))["main"]; rule.MatchString(said) != (name != "broken") {
			t.Errorf("the %s step said %q, and the rule is %q", name, said, rule)
		}
	}
}
