package kube_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// The chart uses a node's usual paths, and owns the DeviceClasses, so this runs alone.
func TestDRADriverWorksFromTheChartsPod(t *testing.T) {
	slow(t)
	cluster, node := newCluster(t), lab.NewNode(t, "t4,t4")
	lab.WriteFile(t, "/etc/gpu-shared/config.toml", draConfig, 0o644)
	lab.Check(t, os.MkdirAll("/run/gpu-shared", 0o755))
	lab.Check(t, os.Symlink("/run/gpu-shared", node.StateDir()))
	t.Cleanup(func() { lab.Check(t, os.RemoveAll("/etc/gpu-shared")) })
	node.StartDaemon()
	s := newSite(t, cluster, cluster.Join(node, lab.KubeOptions{KubeletDir: "/var/lib/kubelet"}))
	image := filepath.Join(lab.TempDir(t), "image.tar")
	lab.Output(t, exec.Command(chart+"/../image", lab.Built(t, "."), runtime.GOARCH, lab.PodImage+"-chart", image))
	lab.Output(t, s.Ctr("images", "import", "--local", image))
	lab.Output(t, cluster.Helm("install", "claims", chart, "--take-ownership", "--set", "dra.enabled=true,install.enabled=false,nri.enabled=false,scheduler.enabled=false",
		"--set-string", "image="+lab.PodImage+"-chart,cdiDir="+node.CDIDir()+",nodeSelector."+lab.TestLabel+"="+cluster.Namespace))
	t.Cleanup(func() { lab.Output(t, cluster.Helm("uninstall", "claims")) })

	c := &draCluster{Cluster: cluster, t: t}
	c.example("two-gpus")
	s.awaitRunning("two-gpus")
	draCheckCap(t, s.probe("two-gpus", "main"), 1, 4*lab.GiB)
	s.remove("two-gpus")
	s.awaitClean()
}
