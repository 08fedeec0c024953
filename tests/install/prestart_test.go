package install

import (
	"encoding/json"
	"os/exec"
	"slices"
	"strconv"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	cdispecs "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// withPrestart runs a container under plain runc, with the cards that NVIDIA's toolkit gave it and our hook.
func withPrestart(t *testing.T, node *lab.Node, request lab.Request, cards ...int) *exec.Cmd {
	t.Helper()
	var nvidia cdispecs.Spec
	lab.Check(t, json.Unmarshal([]byte(lab.Output(t, node.Command(lab.Built(t, "test/nvidia-cdi-spec"),
		node.Sim.Root(), lab.Built(t, "libexec/gpu-shared/nvidia-cdi-hook")))), &nvidia))
	edits := &cdi.ContainerEdits{ContainerEdits: &nvidia.ContainerEdits}
	for _, device := range nvidia.Devices {
		if index, err := strconv.Atoi(device.Name); err == nil && slices.Contains(cards, index) {
			edits.Append(&cdi.ContainerEdits{ContainerEdits: &device.ContainerEdits})
		}
	}
	edits.Hooks = append(edits.Hooks, &cdispecs.Hook{
		HookName: "prestart", Path: node.Program("gpu-shared-hook"), Args: []string{"gpu-shared-hook", "prestart"},
		Env: []string{"GPU_SHARED_STATE_DIR=" + node.StateDir(), "GPU_SHARED_CONFIG=" + node.ConfigFile()},
	})
	runc := node.Runc()
	bundle := runc.Bundle(lab.Container{Request: request}).Edit(func(spec *specs.Spec) { lab.Check(t, edits.Apply(spec)) })
	return runc.Plain("run", "--bundle", bundle.Dir, bundle.Name)
}

func TestPrestartHookBooksTheContainersCardsAndTheWatchdogHoldsThem(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4,t4,t4")
	node.Configure("[defaults]\ndevices = \"1\"\ngpus = 1\n")
	node.StartDaemon()
	p := probe.Start(t, withPrestart(t, node, memory("2Gi"), 0, 2))

	status := node.AwaitShares(1)
	for i, want := range []int64{2 * GiB, 0, 2 * GiB} {
		if got := int64(status.GPUs[i].Booked); got != want {
			t.Errorf("GPU %d has %d bytes booked, want %d", i, got, want)
		}
	}
	if got := status.Shares[0].Layers; !slices.Equal(got, []client.Layer{client.LayerWatchdog}) {
		t.Errorf("the layers are %v, want only the watchdog", got)
	}
	p.Context(0).Alloc(1 * GiB)
	_, _ = p.Do("alloc %d", 2*GiB) // the kill may come before the reply
	if status := p.Wait(); status != 137 {
		t.Errorf("past its cap it ended with status %d, want a kill", status)
	}
	node.AwaitEmpty()
}

func TestPrestartHookGivesTheDriversLimit(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4", func(c *simgpu.Config) { c.CgroupLimits = true })
	p := probe.Start(t, withPrestart(t, node, memory("2Gi"), 0))
	if got := node.AwaitShares(1).Shares[0].Layers; !slices.Equal(got, []client.Layer{client.LayerDriver, client.LayerWatchdog}) {
		t.Fatalf("the layers are %v, want the driver and the watchdog", got)
	}
	p.Context(0).Alloc(1 * GiB)
	p.Refused(1 * GiB)
}

func TestPrestartHookRefusesWhatItCannotGive(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		config  string
		request lab.Request
		cards   []int
		words   string
	}{
		"compute":         {"", lab.Request{"memory": "2Gi", "compute": "30%"}, []int{0}, "compute"},
		"a ceiling":       {"", lab.Request{"memory": "2Gi", "compute-limit": "30%"}, []int{0}, "compute-limit"},
		"default compute": {"[defaults]\ncompute = \"30%\"", memory("2Gi"), []int{0}, "gpu-shared-runtime"},
		"a partition":     {"", lab.Request{"memory": "2Gi", "isolation": "mig"}, []int{0}, "MIG"},
		"a GPU":           {"", memory("2Gi"), nil, "has no GPU"},
		"fewer GPUs":      {"", lab.Request{"memory": "2Gi", "gpus": "1"}, []int{0, 1}, "asks for 1 GPUs and has 2"},
		"other devices":   {"", lab.Request{"memory": "2Gi", "devices": "1"}, []int{0}, "no GPU is both"},
		"no enforcement":  {"[watchdog]\naction = \"report\"", memory("2Gi"), []int{0}, "nothing would hold"},
		"a slip":          {"", lab.Request{"memroy": "2Gi"}, []int{0}, "memroy"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.NewNode(t, "t4,t4")
			node.Configure(c.config)
			node.StartDaemon()
			lab.Fails(t, withPrestart(t, node, c.request, c.cards...), c.words)
			node.AwaitEmpty()
		})
	}
}

func TestPrestartHookTouchesAContainerWithNoRequestOnlyUnderDefaults(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	probe.Start(t, withPrestart(t, node, nil, 0)).Close() // with no daemon

	node.Configure("[defaults]\nmemory = \"3Gi\"")
	node.StartDaemon()
	probe.Start(t, withPrestart(t, node, nil))
	probe.Start(t, withPrestart(t, node, nil, 0))
	if booked := node.AwaitShares(1).GPUs[0].Booked; booked != 3*GiB {
		t.Errorf("%v is booked, want the default", booked)
	}
}
