package limits

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// ErrTooLarge means that a node's cards could not hold a limit even if they were empty.
var ErrTooLarge = errors.New("the node's GPUs are too few or too small")

// Cards gives the cards that are offered as a resource.
func Cards(settings config.Config, resource string, all []client.GPUStatus) []client.GPUStatus {
	return slices.DeleteFunc(slices.Clone(all), func(card client.GPUStatus) bool {
		return settings.OfferOf(card.Index, card.UUID) != settings.Resources()[resource]
	})
}

// UnitsOf gives how much of a resource one of its cards holds.
func UnitsOf(settings config.Config, resource string, card client.GPUStatus) int {
	if resource == config.MemoryResource {
		return int(card.Usable / share.GiB)
	}
	return settings.Kubernetes.Slices
}

// On turns a limit into a request on one node. The pod's own request can ask for less than the limit,
// but never more: the notes say where it tried. The only error is ErrTooLarge, and the request is whole even then.
func (l Limit) On(settings config.Config, all []client.GPUStatus) (r share.Request, notes []string, err error) {
	cards := slices.DeleteFunc(Cards(settings, l.Resource, all), func(card client.GPUStatus) bool {
		return !devices.Choose(l.Request.Devices, card.Index, card.UUID, card.Name)
	})
	r = l.Request
	r.GPUs, r.Memory, r.Compute, r.Devices = max(r.GPUs, 1), share.Memory{}, 0, nil
	if l.Resource != config.MemoryResource && l.Request.GPUs == 0 && r.Isolation != share.IsolationMIG {
		if r.GPUs = l.distinct(settings, cards); r.GPUs < l.Count {
			notes = append(notes, fmt.Sprintf("the limit %v gives fewer devices than that, because of the node's cards: container %q sees %d, with %d slices on each; "+
				"to choose the number, set gpu-shared.io/gpus", l, l.Container, r.GPUs, l.Count/r.GPUs))
		}
	}
	each, most, largest := l.Count/r.GPUs, 0, share.Bytes(0)
	for _, card := range cards {
		r.Devices = append(r.Devices, card.UUID)
		most, largest = max(most, UnitsOf(settings, l.Resource, card)), max(largest, card.Usable)
	}
	switch {
	case len(cards) < r.GPUs:
		err = fmt.Errorf("%w: the limit %v needs %d GPUs, but only %d match; check the pod's annotations gpu-shared.io/gpus and devices", ErrTooLarge, l, r.GPUs, len(cards))
	case mostAlike(cards) < r.GPUs && len(cards) > r.GPUs:
		err = fmt.Errorf("%w: the limit %v needs %d GPUs of one model, and the node has %d; ask for fewer", ErrTooLarge, l, r.GPUs, mostAlike(cards))
	case each > most:
		err = fmt.Errorf("%w: the limit %v needs %d on one GPU, and the largest here holds %d; ask for less, or split it with "+
			"GPU_SHARED_GPUS under the container's `env` (not envFrom or valueFrom), or the annotation gpu-shared.io/gpus", ErrTooLarge, l, each, most)
	}

	// part is the most of a card's time that it may be guaranteed, so that the parts on a card add up.
	var part share.Percent
	if l.Resource == config.MemoryResource {
		r.Memory.Bytes = share.Bytes(min(each, 1<<20)) * share.GiB
		part = share.Percent(100 * r.Memory.Bytes / max(largest, r.Memory.Bytes))
	} else {
		part = share.Percent(100 * float64(each) / float64(max(most, each)))
		r.Memory.Percent, r.Compute = part, part
	}
	if asked := l.Request.Memory; asked != (share.Memory{}) {
		if slices.ContainsFunc(cards, func(card client.GPUStatus) bool { return asked.Of(card.Usable) > r.Memory.Of(card.Usable) }) {
			notes = append(notes, fmt.Sprintf("container %q asks for %v of memory on each GPU, but gets the %v that the limit %v allows", l.Container, asked, r.Memory, l))
		} else {
			r.Memory = asked
		}
	}
	if asked := l.Request.Compute; asked != 0 {
		if r.Compute = min(asked, part); asked > part {
			notes = append(notes, fmt.Sprintf("container %q asks for %v of a GPU's time, but is guaranteed the %.4g%% that the limit %v allows", l.Container, asked, float64(part), l))
		}
	}
	if r.ComputeLimit != 0 {
		r.Compute = min(r.Compute, r.ComputeLimit)
	}
	return r, notes, err
}

// distinct gives the most cards over which a count of slices splits evenly. A partition is always a share's only device.
func (l Limit) distinct(settings config.Config, cards []client.GPUStatus) int {
	cards = slices.DeleteFunc(slices.Clone(cards), func(card client.GPUStatus) bool { return card.MIG != nil && card.MIG.Enabled })
	count := max(min(l.Count, mostAlike(cards), cmp.Or(settings.Max.GPUs, share.MaxGPUs)), 1)
	for l.Count%count != 0 {
		count--
	}
	return count
}

// mostAlike gives how many cards are of the most common model.
func mostAlike(cards []client.GPUStatus) (most int) {
	counts := map[string]int{}
	for _, card := range cards {
		counts[card.Name]++
		most = max(most, counts[card.Name])
	}
	return most
}
