package dra

import (
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Minor versions of Kubernetes 1.
const (
	firstMinor = 34
	// In 1.34 counters must be in the slice of their devices. Later they must not.
	firstWithCountersApart = 35
	// 1.34's scheduler needs padding, and may run beside the API server of 1.35.
	lastWithPadding = 35
)

// slices lays an offer out for an API server of that minor version. The first
// slice is there even if it is empty, which shows that the driver runs.
func (o offer) slices(minor uint) []resourceslice.Slice {
	padded := func(id string, devices []resourceapi.Device) []resourceapi.Device {
		if minor > lastWithPadding || len(devices) == 0 {
			return devices
		}
		return slices.Concat(padding(id, min(max(len(o.cards), 1), share.MaxGPUs)), devices)
	}
	all := []resourceslice.Slice{{Devices: padded("cards", o.cards)}}
	for _, card := range o.partitioned {
		counters, devices := []resourceapi.CounterSet{card.counters}, padded(card.counters.Name, card.partitions)
		if minor < firstWithCountersApart {
			all = append(all, resourceslice.Slice{SharedCounters: counters, Devices: devices})
		} else {
			all = append(all, resourceslice.Slice{SharedCounters: counters}, resourceslice.Slice{Devices: devices})
		}
	}
	return all
}

// padding goes at the head of a slice, and no DeviceClass of ours selects it.
//
// Having found a device with room for the Nth GPU of a request, 1.34's scheduler
// checks for room again, but on the Nth device of the slice (allocateDevice, in
// k8s.io/dynamic-resource-allocation). A full first card would thus close the
// node, and an N past the slice's end panics. So the first count devices have
// room for anything, and the next has room for nothing, which ends the search.
func padding(id string, count int) []resourceapi.Device {
	devices := make([]resourceapi.Device, count+1)
	for i := range devices {
		devices[i] = resourceapi.Device{
			Name:       fmt.Sprintf("padding-%s-%d", id, i),
			Attributes: attributes{"type": text("padding")},
			Capacity:   capacities{memory: {Value: size(1024 * share.TiB)}, compute: {Value: percent(100)}},
		}
	}
	devices[count].AllowMultipleAllocations = new(true)
	devices[count].Capacity = capacities{
		"none": {Value: percent(0), RequestPolicy: &resourceapi.CapacityRequestPolicy{Default: new(percent(1))}},
	}
	return devices
}
