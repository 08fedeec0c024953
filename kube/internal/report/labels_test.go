package report

import (
	"encoding/json"
	"testing"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestAcceleratorHasFlytesName(t *testing.T) {
	for name, want := range map[string]string{
		"Tesla T4": "nvidia-tesla-t4", "Tesla V100-SXM2-16GB": "nvidia-tesla-v100", "NVIDIA A100-SXM4-40GB": "nvidia-tesla-a100",
		"NVIDIA A100 80GB PCIe": "nvidia-a100-80gb", "NVIDIA H100 80GB HBM3": "nvidia-h100", "NVIDIA GeForce RTX 2080 Ti": "nvidia-geforce-rtx-2080-ti",
	} {
		if got := acceleratorOf(modelOf(name)); got != want {
			t.Errorf("%s is %s, want %s", name, got, want)
		}
	}
}

func TestLabelsFollowTheCardsAndLeaveAnothersAccelerator(t *testing.T) {
	t4 := client.GPUStatus{Name: "Tesla T4", Usable: 15 * share.GiB}
	a30 := client.GPUStatus{Name: "NVIDIA A30", Usable: 23 * share.GiB, MIG: &client.MIGStatus{}}
	have := labelsOf(config.Config{}, []client.GPUStatus{t4, {}})
	const changed = `{"gpu-shared.io/card-memory-gib":"23","gpu-shared.io/count":"2","gpu-shared.io/mig":"disabled","gpu-shared.io/model":"mixed"`
	for accelerator, want := range map[string]string{have[flyteLabel]: changed + `,"k8s.amazonaws.com/accelerator":null}`, "the-clouds": changed + "}"} {
		have[flyteLabel] = accelerator
		if got, err := json.Marshal(changes(have, labelsOf(config.Config{}, []client.GPUStatus{t4, a30}))); err != nil || string(got) != want {
			t.Errorf("with %s the patch is %s, want %s", accelerator, got, want)
		}
	}
}
