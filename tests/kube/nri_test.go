package kube_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func withNRI(t *testing.T, config string, options lab.KubeOptions) (s *site, start func()) {
	t.Helper()
	options.NRISocket = lab.TempDir(t) + "/nri.sock"
	s = join(t, newNode(t, "t4,t4"), config, options)
	start = func() {
		t.Helper()
		s.startPlugin("--nri-socket", options.NRISocket)
		s.awaitConnections(1)
	}
	start()
	return s, start
}

func (s *site) awaitConnections(count int) {
	s.t.Helper()
	lab.Await(s.t, "the plugin to connect", func() bool { return strings.Count(s.plugin.Stderr(), "registered with the runtime's NRI") >= count })
}

func TestNRICapsPodsOnAnUntouchedContainerd(t *testing.T) {
	t.Parallel()
	s, start := withNRI(t, "[schedulers]\nenforce = [\"kai\", \"hami\"]\n", lab.KubeOptions{NoHandler: true})
	// NVIDIA's runtime would add the cards that the variable names when it gets the spec.
	s.cluster.Apply("{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: runc}")
	card := s.Status().GPUs[1].UUID
	kai := annotated(newPod("kai", container("main", reportGPUs+"; echo $NVIDIA_VISIBLE_DEVICES >>/dev/termination-log").env("NVIDIA_VISIBLE_DEVICES="+card)), "gpu-memory=2048")
	kai.Spec.RuntimeClassName = new("nvidia")
	hami := newPod("hami", container("main", reportGPUs).env("NVIDIA_VISIBLE_DEVICES=/var/run/nvidia-container-devices", "CUDA_DEVICE_MEMORY_LIMIT_0=3072m"))
	hami.Spec.Volumes = []core.Volume{{Name: "null", VolumeSource: core.VolumeSource{HostPath: &core.HostPathVolumeSource{Path: "/dev/null"}}}}
	hami.Spec.Containers[0].VolumeMounts = []core.VolumeMount{{Name: "null", MountPath: "/var/run/nvidia-container-devices/" + card}}
	s.create(
		kai, hami, annotated(newPod("pod", container("init", "true"), container("a", idle), container("b", idle)), "gpu-shared.io/memory=4Gi"),
		newPod("greedy", container("main", overrun).env("GPU_SHARED_MEMORY=1Gi")), newPod("plain", container("main", reportGPUs)),
		annotated(newPod("misspelt", container("main", idle)), "gpu-shared.io/mem=4Gi"),
	)
	s.expect("kai", "main=2048 void")
	s.expect("hami", "main=3072")
	s.expect("plain", "main=none")
	s.awaitEvent("misspelt", "no such key")
	lab.CheckHas(t, lastWords(s.awaitPhase("greedy", core.PodFailed))["main"], "GPUMemoryKill")
	s.awaitRunning("pod")
	s.probe("pod", "a").Alloc(3 * lab.GiB)
	s.probe("pod", "b").Refused(1 * lab.GiB)
	s.remove("misspelt")
	s.AwaitShares(1)

	// This containerd does not require the plugin, so the pod starts, but with no GPU.
	s.plugin.Stop(syscall.SIGKILL)
	s.create(annotated(newPod("unseen", container("main", reportGPUs+"; cat /dev/termination-log >/tmp/seen; "+idle)), "gpu-shared.io/memory=4Gi"))
	s.awaitRunning("unseen")
	lab.CheckHas(t, lab.Output(t, s.cluster.Exec("unseen", "main", "sh", "-c", "until test -s /tmp/seen; do sleep 0.1; done; cat /tmp/seen")), "none")
	s.probe("pod", "b").Refused(1 * lab.GiB)
	start()
	s.awaitEvent("unseen", "GPUShareMissing")
	s.remove("pod", "unseen")
	s.awaitClean()
}

// offerWholeCards has another device plugin give each of its pods these cards, by NVIDIA's own CDI spec.
func (s *site) offerWholeCards(cards ...string) {
	s.t.Helper()
	lab.WriteFile(s.t, s.CDIDir()+"/nvidia.json", lab.Output(s.t, s.Command(lab.Built(s.t, "test/nvidia-cdi-spec"),
		s.Sim.Root(), lab.Built(s.t, "libexec/gpu-shared/nvidia-cdi-hook"))), 0o644)
	gives := new(api.ContainerAllocateResponse)
	for _, card := range cards {
		gives.CdiDevices = append(gives.CdiDevices, &api.CDIDevice{Name: "nvidia.com/gpu=" + card})
	}
	s.startOtherPlugin("other.sock", gives)
}

func TestPodThatStartedUnseenIsHeldToItsCapOrStopped(t *testing.T) {
	t.Parallel()
	s, start := withNRI(t, "", lab.KubeOptions{NoHandler: true})
	s.offerWholeCards("1")
	s.plugin.Stop(syscall.SIGKILL)
	main := container("main", idle).limit(nvidiaGPU, 1).env("GPU_SHARED_MEMORY=2Gi")
	throttled := newPod("throttled", main.env("GPU_SHARED_COMPUTE_LIMIT=30"))
	throttled.Spec.RestartPolicy = core.RestartPolicyAlways
	s.create(newPod("capped", main), throttled)
	s.awaitRunning("capped", "throttled")
	p := s.probe("capped", "main")
	p.Alloc(1 * lab.GiB)
	s.probe("capped", "main").Alloc(3 * lab.GiB)

	start()
	s.awaitEvent("capped", "GPUShareMissing", "is killed if it passes its cap")
	s.awaitEvent("capped", "GPUMemoryKill")
	p.Alloc(256 * lab.MiB)

	s.awaitEvent("throttled", "GPUShareMissing", "has been killed", "compute-limit")
	if shares := s.AwaitShares(2).Shares; shares[1].ComputeLimit != 30 {
		t.Errorf("after its restart it has %+v", shares[1].Share)
	}
}

func TestContainerKeepsNoCardOfAnotherPluginOutsideItsShare(t *testing.T) {
	t.Parallel()
	s, _ := withNRI(t, offerMemory, lab.KubeOptions{NoHandler: true})
	s.awaitAllocatable(memoryGiB, 30)
	s.offerWholeCards("1")
	both := container("main", "true").limit(memoryGiB, 2).env("GPU_SHARED_DEVICES=0")
	both.Resources.Limits[nvidiaGPU] = resource.MustParse("1")
	s.create(newPod("both", both))
	lab.CheckHas(t, lastWords(s.awaitPhase("both", core.PodFailed))["main"], "GPU 1", "outside the share")

	narrowed, _ := withNRI(t, "", lab.KubeOptions{NoHandler: true})
	narrowed.offerWholeCards("0", "1")
	narrowed.create(newPod("one", container("main", "true").limit(nvidiaGPU, 1).env("GPU_SHARED_MEMORY=2Gi", "GPU_SHARED_GPUS=1")))
	// containerd does not let a plugin take a device away.
	lab.CheckHas(t, lastWords(narrowed.awaitPhase("one", core.PodFailed))["main"], "outside the share")
}

func TestRuntimeThatRequiresThePluginStartsNothingWithoutIt(t *testing.T) {
	t.Parallel()
	s, start := withNRI(t, "", lab.KubeOptions{RequirePlugin: true})
	s.Containerd.Restart(t)
	s.awaitConnections(2)
	// These pass the shim too.
	s.create(underClass(newPod("noted", container("main", idle)), lab.Request{"memory": "2Gi"}),
		underClass(newPod("variable", container("main", idle).env("GPU_SHARED_MEMORY=3Gi")), nil))
	s.awaitRunning("noted", "variable")
	if cards := s.AwaitShares(2).GPUs; cards[0].Booked+cards[1].Booked != 5*lab.GiB {
		t.Errorf("%v and %v are booked, want 5Gi in all", cards[0].Booked, cards[1].Booked)
	}
	s.probe("variable", "main").Refused(3 * lab.GiB)

	s.plugin.Stop(syscall.SIGKILL)
	s.create(annotated(newPod("held", container("main", reportGPUs)), "gpu-shared.io/memory=4Gi"))
	s.awaitEvent("held", "required plugin", "gpu-shared")
	s.expectPending("held")
	start()
	s.expect("held", "main=4096")
	s.remove("noted", "variable")
	s.awaitClean()
}

// containerd gives a plugin 2 s, and then starts the container without it.
func TestBookingThatOutlastsNRIsPatienceIsNotLost(t *testing.T) {
	t.Parallel()
	s, _ := withNRI(t, parkingConfig+"[defaults]\ndevices = 0\n", lab.KubeOptions{NoHandler: true})
	s.Sim.Tune(func(k *simgpu.Knobs) { k.CheckpointTime = 3 * time.Second })
	s.checkParking(annotated(newPod("notebook", container("main", idle)), "gpu-shared.io/memory=9Gi"),
		annotated(newPod("other", container("main", reportGPUs)), "gpu-shared.io/memory=8Gi"))
	s.awaitEvent("other", "share is not ready yet")
}
