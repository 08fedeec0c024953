package allocator

import (
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Cards gives the cards that are offered as a resource.
func Cards(settings config.Config, resource string, all []client.GPUStatus) []client.GPUStatus {
	return slices.DeleteFunc(slices.Clone(all), func(card client.GPUStatus) bool {
		return settings.OfferOf(card.Index, card.UUID) != settings.Resources()[resource]
	})
}

// Units gives how much of a resource one of its cards holds.
func Units(settings config.Config, resource string, card client.GPUStatus) int {
	if resource == config.MemoryResource {
		return int(card.Usable / share.GiB)
	}
	return settings.Kubernetes.Slices
}

// requestFor turns an allocation into a request. The pod's own request can ask for
// less than kubelet allocated, but never more: the notes say where it tried.
func requestFor(settings config.Config, alloc deviceAllocation, all []client.GPUStatus) (r share.Request, notes []string, err error) {
	cards := slices.DeleteFunc(Cards(settings, alloc.resource, all), func(card client.GPUStatus) bool {
		return !devices.Allow(alloc.podRequest.Devices, card.Index, card.UUID)
	})
	r = alloc.podRequest
	r.GPUs, r.Memory, r.Compute, r.Devices, r.Containers = max(r.GPUs, 1), share.Memory{}, 0, nil, nil
	limit := fmt.Sprintf("`%s: %d` of container %q", alloc.resource, len(alloc.units), alloc.container)
	if len(cards) < r.GPUs {
		return r, nil, fmt.Errorf("the limit %s needs %d GPUs, but only %d on this node match; check the pod's annotations gpu-shared.io/gpus and devices",
			limit, r.GPUs, len(cards))
	}
	if len(alloc.units)%r.GPUs != 0 {
		return r, nil, fmt.Errorf("the limit %s does not split evenly over %d GPUs; make the limit a multiple of gpu-shared.io/gpus", limit, r.GPUs)
	}
	each, most, largest := len(alloc.units)/r.GPUs, 0, share.Bytes(0)
	for _, card := range cards {
		r.Devices = append(r.Devices, card.UUID)
		most, largest = max(most, Units(settings, alloc.resource, card)), max(largest, card.Usable)
	}
	if each > most {
		return r, nil, fmt.Errorf("the limit %s needs %d on one GPU, and the largest here holds %d; ask for less, or split it with "+
			"GPU_SHARED_GPUS under the container's `env` (not envFrom or valueFrom), or the annotation gpu-shared.io/gpus", limit, each, most)
	}

	// part is the most of a card's time that it may be guaranteed, so that the parts on a card add up.
	var part share.Percent
	if alloc.resource == config.MemoryResource {
		r.Memory.Bytes = share.Bytes(each) * share.GiB
		part = share.Percent(100 * r.Memory.Bytes / largest)
	} else {
		part = share.Percent(100 * float64(each) / float64(most))
		r.Memory.Percent, r.Compute = part, part
	}
	if asked := alloc.podRequest.Memory; asked != (share.Memory{}) {
		if slices.ContainsFunc(cards, func(card client.GPUStatus) bool { return asked.Of(card.Usable) > r.Memory.Of(card.Usable) }) {
			notes = append(notes, fmt.Sprintf("the pod asks for %v of memory on each GPU, but gets the %v that the limit %s allows", asked, r.Memory, limit))
		} else {
			r.Memory = asked
		}
	}
	if asked := alloc.podRequest.Compute; asked != 0 {
		if r.Compute = min(asked, part); asked > part {
			notes = append(notes, fmt.Sprintf("the pod asks for %v of a GPU's time, but is guaranteed the %.4g%% that the limit %s allows", asked, float64(part), limit))
		}
	}
	if r.ComputeLimit != 0 {
		r.Compute = min(r.Compute, r.ComputeLimit)
	}
	return r, notes, nil
}
