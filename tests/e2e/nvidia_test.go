package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// nvidiaHook stands in for NVIDIA's prestart hook. Where that would mount the real driver over ours
// and add the cards that the spec names, this fails.
const nvidiaHook = `#!/bin/sh
bundle=$(sed 's/.*"bundle":"\([^"]*\)".*/\1/')
case $(grep -o '"NVIDIA_VISIBLE_DEVICES=[^"]*"' "$bundle/config.json" | tail -n 1) in
'' | *=void\") exit 0 ;;
esac
echo "NVIDIA's hook would have undone the cap" >&2
exit 1
`

// nvidiaCDISpec returns the spec that NVIDIA's toolkit would write on the node.
func nvidiaCDISpec(t testing.TB, node *lab.Node) string {
	t.Helper()
	return lab.Output(t, node.Command(lab.Built(t, "test/nvidia-cdi-spec"),
		node.Sim.Root(), lab.Built(t, "libexec/gpu-shared/nvidia-cdi-hook")))
}

// nvidiaCDIDevice returns what an engine does to a spec for the CDI device nvidia.com/gpu=NAME.
func nvidiaCDIDevice(t testing.TB, node *lab.Node, names ...string) func(*specs.Spec) {
	t.Helper()
	var nvidia cdispecs.Spec
	lab.Check(t, json.Unmarshal([]byte(nvidiaCDISpec(t, node)), &nvidia))
	edits := &cdi.ContainerEdits{ContainerEdits: &nvidia.ContainerEdits}
	for _, device := range nvidia.Devices {
		if slices.Contains(names, device.Name) {
			edits.Append(&cdi.ContainerEdits{ContainerEdits: &device.ContainerEdits})
		}
	}
	return func(spec *specs.Spec) { lab.Check(t, edits.Apply(spec)) }
}

// startWithNVIDIAHook installs the program that dockerd must find when it starts, if it is to accept --gpus.
func startWithNVIDIAHook(t *testing.T, models string) *lab.Node {
	t.Helper()
	node := lab.NewNode(t, models)
	lab.WriteFile(t, filepath.Join(node.Install(), "bin/nvidia-container-runtime-hook"), nvidiaHook, 0o755)
	node.StartDaemon()
	return node
}

func TestDockersGPUsFlagChoosesCardsAndKeepsTheCap(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := startWithNVIDIAHook(t, "t4,t4,t4")
		docker := node.Docker(version)
		start := func(gpus string) *probe.Probe {
			p := probe.Start(t, docker.Run(lab.Container{Request: memory("2Gi"), Flags: []string{"--gpus", gpus}}))
			checkContainerCap(t, p, 2*GiB)
			return p
		}
		checkCards(t, node, start("device=2"), 2)
		checkCards(t, node, start(`"device=0,2"`), 0, 2)
		checkCards(t, node, start("all"), 1)

		bare := probe.Start(t, docker.Run(lab.Container{Flags: []string{"--gpus", "all"}}))
		checkCards(t, node, bare, 0, 1, 2)
		bare.Context(0).Refused(14 * GiB)

		// With no daemon either, the container is NVIDIA's to serve, which also shows that the hook can fail.
		node.StopDaemon()
		lab.Fails(t, docker.Run(lab.Container{Flags: []string{"--gpus", "all"}}), "would have undone")
	})
}

func TestDockersCDIDeviceChoosesTheCardAndKeepsTheCap(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4,t4,t4")
	lab.WriteFile(t, filepath.Join(node.CDIDir(), "nvidia.json"), nvidiaCDISpec(t, node), 0o644)
	p := probe.Start(t, node.Docker("26").Run(lab.Container{Request: memory("2Gi"), Flags: []string{"--device", "nvidia.com/gpu=2"}}))
	checkCards(t, node, p, 2)
	checkContainerCap(t, p, 2*GiB)
}

func TestCDIDevicesForEveryCardAreNarrowedToTheShare(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4,t4")
	runc := node.Runc()
	bundle := runc.Bundle(lab.Container{Name: "tenant", Request: lab.Request{"memory": "2Gi", "devices": "1"}})
	p := probe.Start(t, bundle.Edit(nvidiaCDIDevice(t, node, "0", "1", "2")).Run())
	checkCards(t, node, p, 1)
	checkContainerCap(t, p, 2*GiB)
	checkDevices(t, node, runc, "tenant", 1)
}

func TestNvidiasHookInTheSpecDoesNotUndoTheCap(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	hook := filepath.Join(lab.TempDir(t), "nvidia-container-runtime-hook")
	lab.WriteFile(t, hook, nvidiaHook, 0o755)
	ran := filepath.Join(lab.TempDir(t), "ran")
	bundle := node.Runc().Bundle(lab.Container{Request: memory("2Gi"), Env: []string{"NVIDIA_VISIBLE_DEVICES=1"}})
	p := probe.Start(t, bundle.Edit(func(spec *specs.Spec) {
		spec.Hooks = &specs.Hooks{Prestart: []specs.Hook{
			{Path: hook, Args: []string{hook, "prestart"}},
			{Path: "/bin/sh", Args: []string{"sh", "-c", "echo ran >" + ran}},
		}}
	}).Run())
	checkCards(t, node, p, 1)
	checkContainerCap(t, p, 2*GiB)
	if got := strings.TrimSpace(lab.ReadFile(t, ran)); got != "ran" {
		t.Errorf("the hook beside NVIDIA's wrote %q", got)
	}
}

func TestCtrsGPUsFlagChoosesTheCardAndKeepsTheCap(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4,t4,t4")
	// ctr looks for this program, and has a hook run it.
	bin := lab.TempDir(t)
	lab.WriteFile(t, filepath.Join(bin, "nvidia-container-cli"), "#!/bin/sh\nexit 1\n", 0o755)
	run := node.Containerd("1.7").Run(lab.Container{Request: memory("2Gi"), Flags: []string{"--gpus", "2"}})
	run.Env = append(run.Env, "PATH="+bin+":"+lab.Tool(t, "containerd-1.7", "usr/bin"))
	p := probe.Start(t, run)
	checkCards(t, node, p, 2)
	checkContainerCap(t, p, 2*GiB)
}

func TestDockersCountTakesAnyCardsWithRoom(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := startWithNVIDIAHook(t, "t4,t4,t4")
		docker := node.Docker(version)
		run := func(size, gpus string) *exec.Cmd {
			return docker.Run(lab.Container{Request: memory(size), Flags: []string{"--gpus", gpus}})
		}
		checkCards(t, node, probe.Start(t, run("100%", "device=0")), 0)
		checkCards(t, node, probe.Start(t, run("2Gi", "1")), 1)
		checkCards(t, node, probe.Start(t, run("2Gi", "2")), 1, 2)
		lab.Fails(t, run("2Gi", "device=0"), "GPU 0")
		lab.Fails(t, run("2Gi", "4"), "4 GPUs")
	})
}

func TestCountWithNoRequestAndNoToolkitTakesTheFreestCard(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.NewNode(t, "t4,t4")
	// As `gpu-shared setup` does.
	lab.Check(t, os.Symlink("gpu-shared-hook", filepath.Join(node.Install(), "bin/nvidia-container-runtime-hook")))
	node.StartDaemon()
	docker := node.Docker("26")
	probe.Start(t, docker.Run(lab.Container{Request: lab.Request{"memory": "100%", "devices": "0"}}))
	checkCards(t, node, probe.Start(t, docker.Run(lab.Container{Flags: []string{"--gpus=1"}})), 1)
	checkCards(t, node, probe.Start(t, docker.Run(lab.Container{Flags: []string{"--gpus=device=1"}, Env: []string{"CUDA_VISIBLE_DEVICES=1"}})), 1)
	node.AwaitShares(3)
}

func TestContainerWithNoRequestKeepsToItsUsersQuota(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.NewNode(t, "t4,t4")
	node.Configure("[defaults]\nwait = 'forever'\n[quota]\nmemory = '6Gi'")
	node.StartDaemon()
	runc := node.Runc()
	p := probe.Start(t, runc.Bundle(lab.Container{}).Edit(nvidiaCDIDevice(t, node, "0", "1")).Run())
	p.Context(0).Alloc(3 * GiB)
	p.Context(1).Refused(3 * GiB)
	named := probe.Start(t, runc.Bundle(lab.Container{Env: []string{"GPU_SHARED_USER=nobody"}}).Edit(nvidiaCDIDevice(t, node, "1")).Run())
	named.Context(0).Alloc(5 * GiB)
	checkCards(t, node, named, 1)
	// Every CUDA image has this variable, which by itself gives no GPU.
	lab.Output(t, runc.Run(lab.Container{Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}, Args: []string{"test", "!", "-e", "/dev/nvidiactl"}}))
	node.CheckKills()
}

func TestIsolationNoneBooksWholeCardsAndLeavesTheImagesDriver(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	image := lab.NewImage(t)
	image.Write("/usr/local/cuda/compat/libcuda.so.1", "the image's own")
	runc, none := node.Runc(), lab.Request{"isolation": "none", "name": "bare"}
	lab.CheckHas(t, lab.Output(t, runc.Run(lab.Container{Image: image, Request: none, Args: []string{"cat", "/usr/local/cuda/compat/libcuda.so.1"}})), "the image's own")
	node.AwaitEmpty()
	for _, cmd := range []*exec.Cmd{runc.Run(lab.Container{Request: none}), node.Exec(none)} {
		p := probe.Start(t, cmd).Context(0)
		if file := p.Must("symbol cuMemAlloc_v2")[0]; len(p.UUIDs()) != 1 || strings.Contains(file, "gpu-shared") || p.Fill() < 15*GiB {
			t.Errorf("it has the driver %s, and the cards %v", file, p.UUIDs())
		}
	}
	lab.Fails(t, node.Exec(memory("1Mi"), "true"), "no GPU has")
	node.CheckKills()
}

func TestContainerIsToldThatTheNodeLacksItsUVMDevice(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	uvm := node.Sim.Root() + "/dev/nvidia-uvm"
	lab.Check(t, os.Rename(uvm, uvm+"-later"))
	node.StartDaemon()
	runc := node.Runc()
	p := lab.Start(t, runc.Run(lab.Container{Request: memory("1Gi"), Args: []string{"true"}}))
	lab.AwaitHas(t, p.Stderr, "no /dev/nvidia-uvm", "nvidia-modprobe")
	lab.Check(t, os.Rename(uvm+"-later", uvm))
	lab.Output(t, runc.Run(lab.Container{Request: memory("1Gi"), Args: []string{"test", "-c", "/dev/nvidia-uvm"}}))
}

// Docker 29.2 turns --gpus '"device=0,2"' into such devices.
func TestEachNamedCDIDeviceIsACard(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4,t4,t4")
	lab.WriteFile(t, filepath.Join(node.CDIDir(), "nvidia.json"), nvidiaCDISpec(t, node), 0o644)
	docker := node.Docker("26")
	for _, indexes := range [][]int{{0, 2}, {0, 1, 2}} {
		c := lab.Container{Request: memory("2Gi")}
		for _, index := range indexes {
			c.Flags = append(c.Flags, fmt.Sprint("--device=nvidia.com/gpu=", index))
		}
		p := probe.Start(t, docker.Run(c))
		checkCards(t, node, p, indexes...)
		checkContainerCap(t, p, 2*GiB)
	}
	// Other engines keep no record, but some of the node's cards are not "all".
	bundle := node.Runc().Bundle(lab.Container{Request: memory("2Gi")}).Edit(nvidiaCDIDevice(t, node, "0", "2"))
	checkCards(t, node, probe.Start(t, bundle.Run()), 0, 2)
}

func TestCDIDeviceForAllCardsLeavesNoOtherCardsNodesAndNoMPS(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	// The simulator has no DRM nodes and no MPS, so add them as NVIDIA's generator does.
	var nvidia cdispecs.Spec
	lab.Check(t, json.Unmarshal([]byte(nvidiaCDISpec(t, node)), &nvidia))
	all := cdispecs.ContainerEdits{
		Mounts: []*cdispecs.Mount{{HostPath: lab.TempDir(t), ContainerPath: "/tmp/nvidia-mps", Options: []string{"bind"}}},
		Hooks: []*cdispecs.Hook{{
			HookName: "createContainer", Path: lab.Built(t, "libexec/gpu-shared/nvidia-cdi-hook"),
			Args: []string{"nvidia-cdi-hook", "create-symlinks", "--link", "../card1::/dev/dri/by-path/pci-0000:02:00.0-card"},
		}},
	}
	for i, name := range []string{"card0", "card1", "renderD128", "renderD129"} {
		all.DeviceNodes = append(all.DeviceNodes, &cdispecs.DeviceNode{Path: "/dev/dri/" + name, Type: "c", Major: 123, Minor: int64(i)})
	}
	for _, device := range nvidia.Devices {
		all.DeviceNodes = append(all.DeviceNodes, device.ContainerEdits.DeviceNodes...)
	}
	nvidia.Devices = []cdispecs.Device{{Name: "all", ContainerEdits: all}}
	written, err := json.Marshal(nvidia)
	lab.Check(t, err)
	lab.WriteFile(t, filepath.Join(node.CDIDir(), "nvidia.json"), string(written), 0o644)

	docker := node.Docker("26")
	list := func(request lab.Request) string {
		return lab.Output(t, docker.Run(lab.Container{
			Request: request, Flags: []string{"--device=nvidia.com/gpu=all"},
			Args: []string{"sh", "-c", "ls -d /dev/nvidia[0-9] /dev/dri/* /dev/dri/by-path/* /tmp/nvidia-mps 2>/dev/null; true"},
		}))
	}
	if got, want := list(memory("2Gi")), fmt.Sprint("/dev/nvidia", node.Sim.Cards()[0].Minor); got != want {
		t.Errorf("the container has %q, want only %s", got, want)
	}
	node.AwaitEmpty()
	lab.CheckHas(t, list(lab.Request{"isolation": "none"}), "/dev/nvidia0", "/dev/nvidia1", "nvidia-mps")
	node.StopDaemon()
	lab.CheckHas(t, list(nil), "/dev/nvidia0", "/dev/nvidia1", "renderD129", "by-path/pci", "nvidia-mps")
}

func TestImagesCUDAVisibleDevicesFromTheHostDoesNotHideItsCard(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	image := lab.NewImage(t)
	image.Env = append(image.Env, "CUDA_VISIBLE_DEVICES=1")
	p := probe.Start(t, node.Docker("26").Run(lab.Container{Image: image, Request: lab.Request{"memory": "2Gi", "devices": "1"}}))
	checkCards(t, node, p, 1)
	checkContainerCap(t, p, 2*GiB)
}
