package kube_test

import (
	"fmt"
	"maps"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
)

// No engine runs here. Each function below makes the pod that its engine would make of an example:
// the same containers, limits, annotations and selectors, but with reportGPUs as every command.

const examples = "packaging/examples/kubernetes/"

func decode(t *testing.T, path string, documents ...any) {
	t.Helper()
	for i, text := range strings.SplitN(lab.ReadFile(t, lab.Source(path)), "\n---\n", len(documents)) {
		lab.Check(t, yaml.Unmarshal([]byte(text), documents[i]))
	}
}

func reporter(name string, resources core.ResourceRequirements) box {
	b := container(name, reportGPUs)
	b.Resources = resources
	return b
}

// Pachyderm gives its init container the limits of the user's.
func pachydermPod(t *testing.T) *core.Pod {
	var pipeline struct {
		Limits struct {
			GPU struct {
				Type   string
				Number int64
			}
		} `json:"resource_limits"`
	}
	decode(t, examples+"pachyderm-pipeline.yaml", &pipeline)
	gpu := pipeline.Limits.GPU
	return newPod("pachyderm", container("init", reportGPUs).limit(gpu.Type, gpu.Number),
		container("user", reportGPUs).limit(gpu.Type, gpu.Number), container("storage", reportGPUs))
}

func tektonPod(t *testing.T) *core.Pod {
	var task struct {
		Metadata struct{ Annotations map[string]string }
		Spec     struct {
			Steps []struct {
				Name             string
				ComputeResources core.ResourceRequirements
			}
		}
	}
	var run struct {
		Spec struct{ PodTemplate core.PodSpec }
	}
	decode(t, examples+"tekton-task.yaml", &task, &run)
	pod := newPod("tekton")
	pod.Annotations, pod.Spec.RuntimeClassName = task.Metadata.Annotations, run.Spec.PodTemplate.RuntimeClassName
	pod.Spec.InitContainers = []core.Container{container("prepare", reportGPUs).Container, container("place-scripts", reportGPUs).Container}
	for _, step := range task.Spec.Steps {
		pod.Spec.Containers = append(pod.Spec.Containers, reporter("step-"+step.Name, step.ComputeResources).Container)
	}
	return pod
}

func argoPod(t *testing.T) *core.Pod {
	var workflow struct {
		Spec struct {
			Templates []struct {
				NodeSelector map[string]string
				Tolerations  []core.Toleration
				Script       core.Container
			}
		}
	}
	decode(t, "tests/kube/testdata/hera-workflow.yaml", &workflow)
	template := workflow.Spec.Templates[0]
	pod := newPod("argo", container("init", reportGPUs), container("wait", reportGPUs), reporter("main", template.Script.Resources))
	pod.Spec.NodeSelector, pod.Spec.Tolerations = template.NodeSelector, template.Tolerations
	return pod
}

func flytePod(t *testing.T) *core.Pod {
	var task struct {
		Env            []struct{ Key, Value string }
		GPUAccelerator struct{ Device string }
		Resources      struct {
			Limits []struct{ Name, Value string }
		}
	}
	decode(t, "tests/kube/testdata/flyte-task.json", &task)
	main := container("task", reportGPUs)
	for _, variable := range task.Env {
		main = main.env(variable.Key + "=" + variable.Value)
	}
	for _, limit := range task.Resources.Limits {
		if count, err := strconv.ParseInt(limit.Value, 10, 64); err == nil && limit.Name == "GPU" {
			main = main.limit(nvidiaGPU, count)
		}
	}
	pod := newPod("flyte", main)
	pod.Spec.Tolerations = []core.Toleration{{Key: nvidiaGPU, Operator: core.TolerationOpExists}} // from the cluster's resource-tolerations
	pod.Spec.Affinity = &core.Affinity{NodeAffinity: &core.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &core.NodeSelector{
		NodeSelectorTerms: []core.NodeSelectorTerm{{MatchExpressions: []core.NodeSelectorRequirement{
			{Key: "k8s.amazonaws.com/accelerator", Operator: core.NodeSelectorOpIn, Values: []string{task.GPUAccelerator.Device}},
		}}},
	}}}
	return pod
}

// volcanoPod is left to the stock scheduler.
func volcanoPod(t *testing.T, name string) *core.Pod {
	var job struct {
		Spec struct {
			Tasks []struct{ Template core.PodTemplateSpec }
		}
	}
	decode(t, examples+name+".yaml", &job)
	template := job.Spec.Tasks[0].Template
	pod := newPod(name, reporter("main", template.Spec.Containers[0].Resources))
	pod.Annotations, pod.Spec.RuntimeClassName = maps.Clone(template.Annotations), template.Spec.RuntimeClassName
	return pod
}

// volcanoVGPUPod has, in place of its limits, the variables that Volcano's device plugin makes of them.
func volcanoVGPUPod(t *testing.T, cards []client.GPUStatus) *core.Pod {
	pod := volcanoPod(t, "volcano-vgpu-job")
	limits := pod.Spec.Containers[0].Resources.Limits
	main, uuids := container("main", reportGPUs), []string{}
	for i := range limits.Name("volcano.sh/vgpu-number", "").Value() {
		main = main.env(fmt.Sprintf("CUDA_DEVICE_MEMORY_LIMIT_%d=%dm", i, limits.Name("volcano.sh/vgpu-memory", "").Value()))
		uuids = append(uuids, cards[i].UUID)
	}
	pod.Spec.Containers[0] = main.env("CUDA_DEVICE_SM_LIMIT=0", "NVIDIA_VISIBLE_DEVICES="+strings.Join(uuids, ",")).Container
	return pod
}

func TestPodOfEachEngineSeesItsSlice(t *testing.T) {
	t.Parallel()
	t4 := withPlugin(t, "t4,t4,t4", offerMemory+"slices = 4\n[gpu.2]\noffer = \"slices\"\n", memoryGiB, 30)
	rtx := joinCluster(t, t4.cluster, newNode(t, "rtx2080ti"), offerQuarters, lab.KubeOptions{})
	rtx.startPlugin()
	t4.awaitAllocatable(nvidiaGPU, 4)
	rtx.awaitAllocatable(nvidiaGPU, 4)
	t4.create(pachydermPod(t), tektonPod(t), volcanoPod(t, "volcano-job"))
	t4.expect("pachyderm", "init=4096", "user=4096", "storage=none")
	t4.expect("tekton", "prepare=none", "place-scripts=none", "step-warm-up=6144", "step-train=6144", "step-score=6144", "step-publish=none")
	t4.expect("volcano-job", "main=4096 4096")

	lab.Output(t, t4.cluster.Kubectl("taint", "node", t4.Name, rtx.Name, nvidiaGPU+"=present:NoSchedule"))
	t4.create(argoPod(t), flytePod(t))
	t4.expect("argo", "init=none", "wait=none", fmt.Sprint("main=", int64(t4.Status().GPUs[2].Usable)/4/lab.MiB))
	rtx.expect("flyte", fmt.Sprint("task=", int64(rtx.Status().GPUs[0].Usable)*40/100/lab.MiB))
	t4.awaitClean()
	rtx.awaitClean()
}

func TestPythonExamplesGiveWhatThePodsAreMadeFrom(t *testing.T) {
	slow(t)
	t.Parallel()
	for tool, paths := range map[string][2]string{
		"hera":     {examples + "hera_script.py", "tests/kube/testdata/hera-workflow.yaml"},
		"flytekit": {"tests/kube/testdata/serialize_flyte.py", "tests/kube/testdata/flyte-task.json"},
	} {
		python := exec.Command(lab.Tool(t, tool, "bin/python"), "-B", lab.Source(paths[0]))
		python.Env = []string{"PYTHONPATH=" + lab.Source(examples), "HOME=" + lab.TempDir(t)}
		if got := lab.Output(t, python); got != strings.TrimSpace(lab.ReadFile(t, lab.Source(paths[1]))) {
			t.Errorf("%s is out of date; %s gives:\n%s", paths[1], tool, got)
		}
	}
}
