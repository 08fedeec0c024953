package e2e

import (
	"encoding/json"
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

func TestDockersGPUsFlagChoosesCardsAndKeepsTheCap(t *testing.T) {
	lab.Slow(t)
	onEach(t, []string{"20.10", "26"}, func(t *testing.T, version string) {
		node := lab.NewNode(t, "t4,t4,t4")
		// dockerd accepts --gpus only if it finds this program when it starts.
		lab.WriteFile(t, filepath.Join(node.Install(), "bin/nvidia-container-runtime-hook"), nvidiaHook, 0o755)
		node.StartDaemon()
		docker := node.Docker(version)
		start := func(gpus string) *probe.Probe {
			p := probe.Start(t, docker.Run(lab.Container{Request: memory("2Gi"), Flags: []string{"--gpus", gpus}}))
			checkContainerCap(t, p, 2*GiB)
			return p
		}
		checkCards(t, node, start("device=2"), 2)
		checkCards(t, node, start(`"device=0,2"`), 0, 2)
		checkCards(t, node, start("all"), 1)

		// With no request the container is NVIDIA's to serve, which also shows that the hook can fail.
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
