package install

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// removePackage does as dpkg would with our programs, which forgetSetUp has put on an overlay.
func removePackage(t *testing.T, node *lab.Node) (said string) {
	t.Helper()
	said = lab.Output(t, node.Command(lab.Source("packaging/scripts/before-remove"), "remove"))
	for _, program := range []string{"gpu-shared", "gpu-shared-runtime", "gpu-shared-hook", "containerd-shim-gpu-shared-v2"} {
		lab.Check(t, os.Remove(node.Program(program)))
	}
	return said + lab.Output(t, node.Command(lab.Source("packaging/scripts/after-remove"), "purge"))
}

func TestContainersOfTheDefaultRuntimeStartAfterAnUndo(t *testing.T) {
	onStockDocker(t, "t4", func(t *testing.T, d *stockDocker, image string) {
		d.setUp("--default-runtime")
		lab.Output(t, d.command("create", "--name=web", "--network=none", image, "echo", "served"))
		lab.CheckHas(t, d.setUp("--undo"), "plain runc", "web")
		lab.CheckHas(t, lab.Output(t, d.command("start", "--attach", "web")), "served")
		lab.CheckHas(t, lab.Output(t, d.command("info", "--format={{.DefaultRuntime}}")), "runc")

		lab.CheckHas(t, d.setUp(), "added the runtime")
		lab.CheckHas(t, contentOf(t, daemonJSON), "gpu-shared-runtime")
		d.setUp("--undo")
		lab.Output(t, d.command("rm", "web"))
		d.setUp("--undo")
		checkContent(t, "once no container needs the name", daemonJSON, missing)
	})
}

func TestContainersStopAndStartAfterThePackageIsRemoved(t *testing.T) {
	onStockDocker(t, "t4", func(t *testing.T, d *stockDocker, image string) {
		d.setUp("--default-runtime")
		for name, flag := range map[string]string{"web": "--restart=always", "train": "--env=GPU_SHARED_MEMORY=2Gi"} {
			lab.Output(t, d.command("run", "--detach", "--name", name, "--network=none", "--stop-timeout=0", flag, image, "sleep", "9999"))
		}
		lab.CheckHas(t, removePackage(t, d.node), "train, web", "gpu-shared-runtime, so it is now a link")
		for _, name := range []string{"web", "train"} {
			lab.Output(t, d.command("exec", name, "true"))
			lab.Output(t, d.command("restart", name))
			lab.Output(t, d.command("exec", name, "true"))
		}

		// They now run on runc itself, so the link can go.
		lab.Check(t, os.Remove(d.node.Program("gpu-shared-runtime")))
		d.restart()
		lab.Await(t, "web to come back", func() bool { return d.command("exec", "web", "true").Run() == nil })
		lab.Output(t, d.command("rm", "--force", "web", "train"))
	})
}

func TestPodmansContainersStartAfterThePackageIsRemoved(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.NewNode(t, "t4")
	podman := node.Podman()
	lab.Output(t, node.CLI("setup", "podman", "--default-runtime"))
	archive, image := lab.BareImage(t).Archive()
	lab.Output(t, podman.Command("load", "--input", archive))
	lab.Output(t, podman.Command("create", "--name=web", "--network=none", image, "echo", "served"))
	lab.CheckHas(t, removePackage(t, node), "plain runc", "web")
	lab.CheckHas(t, lab.Output(t, podman.Command("start", "--attach", "web")), "served")
	if runtime := lab.Output(t, podman.Command("info", "--format={{.Host.OCIRuntime.Name}}")); runtime != "runc" {
		t.Errorf("the default runtime is %q", runtime)
	}
}

func TestContainerdsContainersStartAfterThePackageIsRemoved(t *testing.T) {
	lab.Slow(t)
	forgetSetUp(t)
	node := lab.NewNode(t, "t4")
	node.UseTools("containerd-1.7")
	put(t, containerdConfig, "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n")
	command := func(args string) *exec.Cmd { return node.Command("/usr/bin/env", strings.Fields(args)...) }
	lab.Start(t, command("containerd --root "+lab.TempDir(t)))
	lab.Await(t, "containerd to answer", func() bool { return command("ctr version").Run() == nil })
	root := lab.BareImage(t).Root
	lab.Output(t, command("ctr containers create --runtime io.containerd.gpu-shared.v2 --rootfs "+root+" web /bin/echo served"))
	lab.CheckHas(t, removePackage(t, node), "containerd-shim-gpu-shared-v2, so it is now a link")
	lab.CheckHas(t, lab.Output(t, command("ctr tasks start web")), "served")
}
