package plugin

import (
	"fmt"
	"slices"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/limiter/client"
)

const unitPrefix = "gpu-shared-"

// capacity is how many units of a resource a node has.
type capacity struct {
	total, healthy int
}

func capacityOf(settings config.Config, resource string, cards []client.GPUStatus) (s capacity) {
	for _, card := range limits.Cards(settings, resource, cards) {
		units := limits.UnitsOf(settings, resource, card)
		s.total += units
		if card.Healthy && card.Problem == "" {
			s.healthy += units
		}
	}
	return s
}

// devices keeps the units that are in use healthy as far as it can, since a
// kubelet that restarts ends a waiting pod that has an unhealthy one.
func (s capacity) devices(inUse map[string]bool) []*api.Device {
	var used, free []*api.Device
	for i := range s.total {
		device := &api.Device{ID: fmt.Sprint(unitPrefix, i), Health: api.Unhealthy}
		if inUse[device.GetID()] {
			used = append(used, device)
		} else {
			free = append(free, device)
		}
	}
	devices := slices.Concat(used, free)
	for _, device := range devices[:s.healthy] {
		device.Health = api.Healthy
	}
	return devices
}
