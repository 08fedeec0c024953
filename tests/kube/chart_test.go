package kube_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/tools/clientcmd"

	"gpu-shared.io/gpu-shared/tests/lab"
)

var chart = lab.Source("packaging/helm/gpu-shared")

// The chart uses a node's usual paths, and owns the RuntimeClass, so this runs alone.
func TestChartSetsUpANodeThatHasNoPackage(t *testing.T) {
	const driverRoot, prefix = "/run/nvidia/driver", "/opt/gpu-shared"
	cluster, node := newCluster(t), newNode(t, "t4")
	lab.Check(t, os.Remove(node.ConfigFile()))
	lab.Check(t, os.Symlink("/etc/gpu-shared/config.toml", node.ConfigFile()))
	lab.Check(t, os.Symlink("/run/gpu-shared", node.StateDir()))
	s := newSite(t, cluster, cluster.Join(node, lab.KubeOptions{KubeletDir: "/var/lib/kubelet"}))
	image := filepath.Join(lab.TempDir(t), "image.tar")
	lab.Output(t, exec.Command(lab.Source("packaging/helm/image"), lab.Built(t, "."), runtime.GOARCH, "localhost/gpu-shared:local", image))
	lab.Output(t, s.Ctr("images", "import", "--local", image))
	lab.Output(t, cluster.Kubectl("label", "node", s.Name, "nvidia.com/gpu.present=true"))

	engineConfig := filepath.Join(filepath.Dir(s.CRISocket), "containerd.toml")
	lab.Output(t, cluster.Helm("install", "gpus", chart, "--take-ownership", "--set", "install.enabled=true,install.restartEngine=false,dra.enabled=true",
		"--set-string", "install.engineConfig="+engineConfig, "--set-literal", "config="+offerQuarters))
	t.Cleanup(func() {
		if t.Failed() {
			logs, _ := cluster.Kubectl("logs", "--prefix", "--selector=app.kubernetes.io/name=gpu-shared").CombinedOutput()
			t.Logf("%s", logs)
		}
		lab.Output(t, cluster.Helm("uninstall", "gpus"))
		lab.Check(t, os.RemoveAll("/etc/gpu-shared"))
	})
	lab.Await(t, "the installer to wait for the driver", func() bool {
		log, _ := cluster.Kubectl("logs", "daemonset/gpus-host").Output() // there may be no pod yet
		return strings.Contains(string(log), "waiting for NVIDIA's driver")
	})
	if _, err := os.Stat(prefix); err == nil {
		t.Errorf("a node with no driver got %s", prefix)
	}

	// As the GPU Operator does.
	lab.Check(t, os.MkdirAll(driverRoot, 0o755))
	lab.Check(t, unix.Mount(node.Sim.Root(), driverRoot, "", unix.MS_BIND|unix.MS_REC, ""))
	t.Cleanup(func() { lab.Check(t, unix.Unmount(driverRoot, unix.MNT_DETACH)) })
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

	s.create(newPod("greedy", container("main", fmt.Sprintf(
		`probe "driver /.gpu-shared/driver/libcuda.so" "context 0" "alloc %d" wait`, 6*lab.GiB,
	)).limit(nvidiaGPU, 1)))
	s.awaitEvent("greedy", "GPUMemoryKill")
	s.remove("pod")
	s.AwaitShares(0)

	// What the plugin's account may do to a node, and may not.
	as := func(node string, args ...string) *exec.Cmd {
		return cluster.Kubectl(append(args, "--kubeconfig="+kubeconfigAs(t, cluster, "gpus", node))...)
	}
	_, err := coreAPI(t, kubeconfigAs(t, cluster, "gpus", s.Name)).Nodes().
		PatchStatus(t.Context(), s.Name, []byte(`{"status":{"allocatable":{"nvidia.com/gpu":"0"}}}`))
	lab.Check(t, err)
	lab.Fails(t, as("another", "label", "node", s.Name, "gpu-shared.io/count=9", "--overwrite"), "only its own node")
	lab.Fails(t, as(s.Name, "label", "node", s.Name, "team=mine"), "only its own labels")
	lab.Fails(t, as(s.Name, "taint", "node", s.Name, "mine=true:NoSchedule"), "only its own labels")
	lab.Fails(t, as(s.Name, "get", "secrets"), "forbidden")
}

// kubeconfigAs returns one that may do what a release's pod on a node may.
func kubeconfigAs(t *testing.T, cluster *lab.Cluster, release, node string) string {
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
	manifest := lab.Output(t, cluster.Helm("template", "plain", chart))
	if strings.Contains(manifest, "privileged: true") || strings.Contains(manifest, "hostPID") {
		t.Errorf("the default chart is privileged:\n%s", manifest)
	}
	check := cluster.Kubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "--filename=-")
	check.Stdin = strings.NewReader(manifest)
	lab.Output(t, check)
	lab.Fails(t, cluster.Helm("template", "plain", chart, "--set=instal.enabled=true"), "instal")
	lab.Fails(t, cluster.Helm("template", "plain", chart, "--set=config=x"), "install.enabled=true")
}
