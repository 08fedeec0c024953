package kube_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	core "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"gpu-shared.io/gpu-shared/tests/lab"
)

var chart = lab.Source("packaging/helm/gpu-shared")

const driverRoot, prefix = "/run/nvidia/driver", "/opt/gpu-shared"

// chartNode has the chart's image, and no driver yet. The chart uses a node's usual paths, and owns the RuntimeClass, so its tests run alone.
func chartNode(t *testing.T, options lab.KubeOptions) *site {
	t.Helper()
	cluster, node := newCluster(t), newNode(t, "t4")
	lab.Check(t, os.Remove(node.ConfigFile()))
	lab.Check(t, os.Symlink("/etc/gpu-shared/config.toml", node.ConfigFile()))
	lab.Check(t, os.Symlink("/run/gpu-shared", node.StateDir()))
	options.KubeletDir = "/var/lib/kubelet"
	s := newSite(t, cluster, cluster.Join(node, options))
	image := filepath.Join(lab.TempDir(t), "image.tar")
	lab.Output(t, exec.Command(lab.Source("packaging/helm/image"), lab.Built(t, "."), runtime.GOARCH, "localhost/gpu-shared:local", image))
	lab.Output(t, s.Ctr("images", "import", "--local", image))
	lab.Output(t, cluster.Kubectl("label", "node", s.Name, "nvidia.com/gpu.present=true"))
	t.Cleanup(func() {
		if t.Failed() {
			logs, _ := cluster.Kubectl("logs", "--prefix", "--selector=app.kubernetes.io/name=gpu-shared").CombinedOutput()
			t.Logf("%s", logs)
		}
		lab.Output(t, cluster.Kubectl("delete", "pods", "--selector=!app.kubernetes.io/name"))
		lab.Output(t, cluster.Helm("uninstall", "gpus"))
		for name := range s.node().Labels {
			if strings.HasPrefix(name, "gpu-shared.io/") && name != "gpu-shared.io/deploy" {
				t.Errorf("the label %s is left", name)
			}
		}
		lab.Await(t, "the daemon to end", func() bool { return len(lab.Running("gpu-shared")) == 0 })
		lab.Output(t, exec.Command("rm", "-rf", "/etc/gpu-shared", prefix))
		_ = unix.Unmount(driverRoot, unix.MNT_DETACH) // a test may have failed before it had one
	})
	return s
}

// loadDriver does as the GPU Operator does.
func (s *site) loadDriver() {
	s.t.Helper()
	lab.Check(s.t, os.MkdirAll(driverRoot, 0o755))
	lab.Check(s.t, unix.Mount(s.Sim.Root(), driverRoot, "", unix.MS_BIND|unix.MS_REC, ""))
}

func (s *site) awaitLog(words string) {
	s.t.Helper()
	lab.Await(s.t, "a pod of the chart to log "+words, func() bool {
		log, _ := s.cluster.Kubectl("logs", "--selector=app.kubernetes.io/component=host").Output() // there may be no pod yet
		return strings.Contains(string(log), words)
	})
}

func TestChartAloneCapsPodsAndNoBadConfigReplacesItsDaemon(t *testing.T) {
	s := chartNode(t, lab.KubeOptions{NoHandler: true, NRISocket: "/var/run/nri/nri.sock"})
	s.loadDriver()
	image := lab.NewImage(t)
	image.Install(lab.Tool(t, "kubernetes", "bin/kube-scheduler"), "/usr/bin/kube-scheduler")
	name := regexp.MustCompile(`\S+/kube-scheduler`).FindString(lab.ReadFile(t, chart+"/values.yaml"))
	s.Load(name+":"+regexp.MustCompile(`v[\d.]+\d`).FindString(s.node().Status.NodeInfo.KubeletVersion), image)
	lab.Output(t, s.cluster.Helm("install", "gpus", chart, "--take-ownership", "--wait", "--timeout=2m"))
	s.create(gibPod("pod", 5), tektonPod(t))
	s.expect("tekton", "step-warm-up=6144", "step-publish=none")
	s.cluster.Apply(strings.ReplaceAll(lab.ReadFile(t, lab.Source(examples+"pod.yaml")), "ubuntu:24.04", lab.PodImage))
	s.awaitPhase("gpu-shared-example", core.PodSucceeded)
	lab.CheckHas(t, lab.Output(t, s.cluster.Kubectl("logs", "gpu-shared-example")), "4096MiB")
	if pod := s.awaitPhase("pod", core.PodRunning); pod.Spec.SchedulerName != "gpus" {
		t.Errorf("the pod was placed by %s", pod.Spec.SchedulerName)
	}
	p := s.probe("pod", "main")
	p.Alloc(4 * lab.GiB)
	p.Refused(1 * lab.GiB)
	for _, set := range []string{"daemonset/gpus", "daemonset/gpus-host"} {
		lab.CheckHas(t, lab.Output(t, s.cluster.Kubectl("exec", set, "--", "gpu-shared", "status")), "Tesla T4", "5Gi")
		lab.CheckHas(t, lab.Output(t, s.cluster.Kubectl("exec", set, "--", "gpu-shared", "doctor")),
			"the plugin is connected", "containerd does not require the plugin", "required_plugins", "CUDA gave")
	}
	plugin := lab.Output(t, s.cluster.Kubectl("get", "pod", "--selector=app.kubernetes.io/component=kubelet", "--output=jsonpath={.items[0].metadata.name}"))
	lab.CheckHas(t, lab.Output(t, s.cluster.Kubectl("get", "--raw", fmt.Sprintf("/api/v1/namespaces/%s/pods/%s:9835/proxy/metrics", s.cluster.Namespace, plugin))), `pod="pod"`)

	// Each value is valid, so Helm cannot tell.
	daemon := lab.Running("gpu-shared")
	lab.Output(t, s.cluster.Helm("upgrade", "gpus", chart, "--reuse-values", "--set=settings.kubernetes.slices=4"))
	s.awaitLog("have no effect unless a card has offer")
	s.create(sized("meanwhile", reportGPUs, 1))
	s.expect("meanwhile", "main=1024")
	if now := lab.Running("gpu-shared"); len(now) != 1 || !slices.Equal(now, daemon) {
		t.Errorf("the daemon was %v, and is %v", daemon, now)
	}
	lab.Output(t, s.cluster.Helm("upgrade", "gpus", chart, "--reuse-values", "--set=settings.kubernetes.offer=slices"))
	s.awaitAllocatable(nvidiaGPU, 4)
	s.create(annotated(newPod("slice", container("main", reportGPUs).limit(nvidiaGPU, 1)), "gpu-shared.io/memory=1Gi"))
	s.expect("slice", "main=1024")
	p.Refused(1 * lab.GiB)
	p.Close()
	lab.Fails(t, s.cluster.Helm("uninstall", "gpus"), s.cluster.Namespace+"/pod on "+s.Name, "kubectl drain")
	lab.Output(t, s.cluster.Helm("rollback", "gpus", "3"))
	s.remove("pod")
	s.AwaitShares(0)

	// The GPU Operator upgrades the driver.
	lab.Output(t, s.cluster.Kubectl("label", "node", s.Name, "nvidia.com/gpu.deploy.client=paused-for-driver-upgrade"))
	lab.Await(t, "the daemon to let go of the driver", func() bool { return unix.Unmount(driverRoot, 0) == nil })
	lab.Output(t, s.cluster.Kubectl("label", "--overwrite", "node", s.Name, "nvidia.com/gpu.deploy.client=true"))
	s.awaitLog("waiting for NVIDIA's driver")
	s.loadDriver()
	s.create(newPod("after", container("main", reportGPUs).limit(nvidiaGPU, 1).env("GPU_SHARED_MEMORY=2Gi")))
	s.expect("after", "main=2048")
}

func TestChartSetsUpANodeThatHasNoPackage(t *testing.T) {
	s := chartNode(t, lab.KubeOptions{})
	cluster, engineConfig := s.cluster, filepath.Join(filepath.Dir(s.CRISocket), "containerd.toml")
	lab.Output(t, cluster.Helm("install", "gpus", chart, "--take-ownership", "--set", "nri.enabled=false,scheduler.enabled=false,install.restartEngine=false,dra.enabled=true",
		"--set-string", "install.engineConfig="+engineConfig, "--set-literal", "config="+offerQuarters))
	s.awaitLog("waiting for NVIDIA's driver")
	if _, err := os.Stat(prefix); err == nil {
		t.Errorf("a node with no driver got %s", prefix)
	}
	lab.Fails(t, cluster.Kubectl("exec", "daemonset/gpus-host", "--", "gpu-shared", "status"), "once the node has NVIDIA's driver")
	s.loadDriver()
	s.awaitAllocatable(nvidiaGPU, 4)
	s.Containerd.Restart(t)

	s.create(underClass(newPod("pod", container("main", idle).limit(nvidiaGPU, 2)), lab.Request{"memory": "5Gi"}))
	s.awaitRunning("pod")
	p := s.probe("pod", "main")
	p.Alloc(4 * lab.GiB)
	p.Refused(1 * lab.GiB)
	p.Close()
	if selector := s.pod("pod").Spec.NodeSelector; selector["gpu-shared.io/present"] != "true" {
		t.Errorf("the runtime class gave the selector %v", selector)
	}
	if !slices.ContainsFunc(lab.Running("containerd-shim-gpu-shared-v2"), func(pid int) bool {
		path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
		return strings.HasPrefix(path, prefix)
	}) {
		t.Errorf("the pod does not run under the installed shim")
	}

	s.create(newPod("greedy", container("main", overrun).limit(nvidiaGPU, 1)))
	s.awaitEvent("greedy", "GPUMemoryKill")
	s.remove("pod")
	s.AwaitShares(0)

	// What the plugin's account may do to a node, and may not.
	as := func(node string, args ...string) *exec.Cmd {
		return cluster.Kubectl(append(args, "--kubeconfig="+kubeconfigAs(t, cluster, "gpus", node))...)
	}
	nodes := coreAPI(t, kubeconfigAs(t, cluster, "gpus", s.Name)).Nodes()
	for status, allowed := range map[string]bool{
		`{"allocatable":{"nvidia.com/gpu":"0"}}`: true, `{"allocatable":{"cpu":"0"}}`: false, `{"capacity":{"pods":"1"}}`: false, `{"conditions":null}`: false,
	} {
		_, err := nodes.PatchStatus(t.Context(), s.Name, []byte(`{"status":`+status+"}"))
		if allowed && err != nil || !allowed && !strings.Contains(fmt.Sprint(err), "only its own labels") {
			t.Errorf("the status %s got %v", status, err)
		}
	}
	lab.Fails(t, as("another", "label", "node", s.Name, "gpu-shared.io/count=9", "--overwrite"), "only its own node")
	lab.Fails(t, as(s.Name, "label", "node", s.Name, "team=mine"), "only its own labels")
	lab.Fails(t, as(s.Name, "taint", "node", s.Name, "mine=true:NoSchedule"), "only its own labels")
	forged := as(s.Name, "create", "--filename=-")
	forged.Stdin = strings.NewReader(fmt.Sprintf("{apiVersion: v1, kind: Event, metadata: {name: forged}, involvedObject: {namespace: %s}, source: {component: kubelet, host: %s}}", cluster.Namespace, s.Name))
	lab.Fails(t, forged, "only in its own name")
	lab.Fails(t, as(s.Name, "get", "secrets"), "forbidden")
	lab.Fails(t, as(s.Name, "annotate", "node", s.Name, "team=mine"), "only its own labels")

	lab.Output(t, cluster.Kubectl("label", "node", s.Name, "gpu-shared.io/deploy=false"))
	lab.Await(t, "the node to be out", func() bool {
		node := s.node()
		return node.Labels["gpu-shared.io/present"]+node.Annotations[offerAnnotation] == "" && len(lab.Running("gpu-shared")) == 0
	})
}

// kubeconfigAs returns one that may do what a release's pod on a node may.
func kubeconfigAs(t testing.TB, cluster *lab.Cluster, release, node string) string {
	t.Helper()
	kubeconfig, err := clientcmd.LoadFromFile(cluster.Kubeconfig)
	lab.Check(t, err)
	for _, user := range kubeconfig.AuthInfos {
		user.Impersonate = "system:serviceaccount:" + cluster.Namespace + ":" + release
		user.ImpersonateUserExtra = map[string][]string{"authentication.kubernetes.io/node-name": {node}}
	}
	path := filepath.Join(lab.TempDir(t), "kubeconfig")
	lab.Check(t, clientcmd.WriteToFile(*kubeconfig, path))
	return path
}

func TestChartIsPrivilegedOnlyToInstallAndRefusesSlips(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	manifest := lab.Output(t, cluster.Helm("template", "plain", chart, "--set=install.enabled=false,nri.enabled=false"))
	if strings.Contains(manifest, "privileged: true") || strings.Contains(manifest, "hostPID") {
		t.Errorf("the chart is privileged:\n%s", manifest)
	}
	check := cluster.Kubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "--filename=-")
	check.Stdin = strings.NewReader(manifest)
	lab.Output(t, check)
	lab.Fails(t, cluster.Helm("template", "plain", chart, "--set=instal.enabled=true"), "instal")
	lab.Fails(t, cluster.Helm("template", "plain", chart, "--set=config=x,install.enabled=false"), "install.enabled=true")
	installing := func(flag string) *exec.Cmd {
		return cluster.Helm("template", "plain", chart, flag)
	}
	for flag, words := range map[string]string{
		"--set=settings.kubernetes.ofer=dra": "ofer", "--set=settings.kubernetes.offer=slice": "offer", "--set=settings.max.memory=4Gx": "memory",
		"--set-literal=config=[kubernets]\noffer = 'dra'\n": "config",
	} {
		lab.Fails(t, installing(flag), words)
	}
	lab.Output(t, installing("--set-literal=config=\ufeff# [notes]\r\n\r\n [ Max ]\r\nmemory = '4Gi'\r\n[gpu.0]"))
	lab.CheckHas(t, lab.Output(t, installing("--set=metrics.podMonitor.enabled=true,evict.enabled=true")), "kind: PodMonitor", "pods/eviction", "--evict=true")
	lab.CheckHas(t, lab.Output(t, installing("--set=settings.quota.memory=8Gi")), `offer = \"memory-gib\"`, `memory = \"8Gi\"`)
	lab.CheckHas(t, lab.Output(t, installing("--set=settings.schedulers.enforce={kai}")), `offer = \"none\"`)
}
