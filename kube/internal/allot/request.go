package allot

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Cards gives those that a resource is drawn from.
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

// requestFor turns a lot into a request, which its wish narrows and never
// widens. The notes say where the wish was cut down.
func requestFor(settings config.Config, l lot, all []client.GPUStatus) (r share.Request, notes []string, err error) {
	cards := slices.DeleteFunc(Cards(settings, l.resource, all), func(card client.GPUStatus) bool { return !allows(l.wish.Devices, card) })
	r = share.Request{GPUs: max(l.wish.GPUs, 1), ComputeLimit: l.wish.ComputeLimit, Isolation: l.wish.Isolation, OnOverrun: l.wish.OnOverrun}
	limit := fmt.Sprintf("`%s: %d` of container %q", l.resource, len(l.units), l.holder)
	if len(cards) < r.GPUs {
		return r, nil, fmt.Errorf("%s is to be on %d GPUs, but this node offers it %d; check the pod's gpu-shared.io/gpus and devices",
			limit, r.GPUs, len(cards))
	}
	if len(l.units)%r.GPUs != 0 {
		return r, nil, fmt.Errorf("%s does not split evenly over %d GPUs; make the limit a multiple of gpu-shared.io/gpus", limit, r.GPUs)
	}
	each, most, largest := len(l.units)/r.GPUs, 0, share.Bytes(0)
	for _, card := range cards {
		r.Devices = append(r.Devices, card.UUID)
		most, largest = max(most, Units(settings, l.resource, card)), max(largest, card.Usable)
	}
	if each > most {
		return r, nil, fmt.Errorf("%s puts %d on one GPU, and the largest here holds %d; ask for less, or split it with "+
			"the annotation gpu-shared.io/gpus and `runtimeClassName: %s`", limit, each, most, runtimeClass)
	}

	// part is the most of a card's time that it may be guaranteed, so that the parts on a card add up.
	var part share.Percent
	if l.resource == config.MemoryResource {
		r.Memory.Bytes = share.Bytes(each) * share.GiB
		part = share.Percent(100 * r.Memory.Bytes / largest)
	} else {
		part = share.Percent(100 * float64(each) / float64(most))
		r.Memory.Percent, r.Compute = part, part
	}
	if wish := l.wish.Memory; wish != (share.Memory{}) {
		if slices.ContainsFunc(cards, func(card client.GPUStatus) bool { return wish.Of(card.Usable) > r.Memory.Of(card.Usable) }) {
			notes = append(notes, fmt.Sprintf("it asks for %v of memory on a GPU, but gets the %v that %s gives", wish, r.Memory, limit))
		} else {
			r.Memory = wish
		}
	}
	if wish := l.wish.Compute; wish != 0 {
		if r.Compute = min(wish, part); wish > part {
			notes = append(notes, fmt.Sprintf("it asks for %v of a GPU's time, but is guaranteed the %.4g%% that %s gives", wish, float64(part), limit))
		}
	}
	if r.ComputeLimit != 0 {
		r.Compute = min(r.Compute, r.ComputeLimit)
	}
	return r, notes, nil
}

// allows takes a list as in share.ParseDevices.
func allows(devices []string, card client.GPUStatus) bool {
	return len(devices) == 0 || slices.ContainsFunc(devices, func(name string) bool {
		return name == "all" || name == strconv.Itoa(card.Index) || strings.HasPrefix(card.UUID, name)
	})
}
