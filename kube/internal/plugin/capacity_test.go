package plugin

import (
	"slices"
	"testing"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestOnlyCardsThatTakeSharesCountAsHealthyAndUnitsInUseComeFirst(t *testing.T) {
	settings := config.Config{Kubernetes: config.Kubernetes{Offer: config.OfferMemory}, Cards: map[string]config.Card{"3": {Offer: config.OfferNone}}}
	c := capacityOf(settings, config.MemoryResource, []client.GPUStatus{
		{Index: 0, Usable: 2*share.GiB + share.MiB, Healthy: true},
		{Index: 1, Usable: 4 * share.GiB, Problem: "it needs a reset"},
		{Index: 2, Usable: 8 * share.GiB, Healthy: true, Exclusive: true, Problem: "it is in use"},
		{Index: 3, Usable: 16 * share.GiB, Healthy: true},
	})
	devices := c.devices(map[string]bool{"gpu-shared-9": true})
	var healthy []string
	for _, device := range devices {
		if device.GetHealth() == api.Healthy {
			healthy = append(healthy, device.GetID())
		}
	}
	if want := []string{"gpu-shared-9", "gpu-shared-0"}; len(devices) != 14 || !slices.Equal(healthy, want) {
		t.Errorf("of %d units %v are healthy, want %v of 14", len(devices), healthy, want)
	}
}
