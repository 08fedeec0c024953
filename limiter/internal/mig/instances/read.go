// Package instances reads, makes and destroys MIG instances through NVML.
package instances

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// variants are the profiles that add or drop a media or graphics engine. We
// make none of them, but must know them when someone else has.
var variants = map[int]string{
	nvml.GPU_INSTANCE_PROFILE_1_SLICE_REV1:   "+me",
	nvml.GPU_INSTANCE_PROFILE_2_SLICE_REV1:   "+me",
	nvml.GPU_INSTANCE_PROFILE_1_SLICE_GFX:    "+gfx",
	nvml.GPU_INSTANCE_PROFILE_2_SLICE_GFX:    "+gfx",
	nvml.GPU_INSTANCE_PROFILE_3_SLICE_GFX:    "+gfx",
	nvml.GPU_INSTANCE_PROFILE_4_SLICE_GFX:    "+gfx",
	nvml.GPU_INSTANCE_PROFILE_1_SLICE_NO_ME:  "-me",
	nvml.GPU_INSTANCE_PROFILE_2_SLICE_NO_ME:  "-me",
	nvml.GPU_INSTANCE_PROFILE_1_SLICE_ALL_ME: "+me.all",
	nvml.GPU_INSTANCE_PROFILE_2_SLICE_ALL_ME: "+me.all",
}

// Read gives a card's layout, or nil if it cannot be partitioned. total is its
// memory, and busy says whether a process uses a MIG device.
func Read(device nvml.Device, total share.Bytes, busy func(nvml.Device) bool) (*mig.Layout, error) {
	current, pending, ret := device.GetMigMode()
	if ret == nvml.ERROR_NOT_SUPPORTED {
		return nil, nil //nolint:nilnil // most cards
	}
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("reading its MIG mode: %w", ret)
	}
	l := &mig.Layout{Enabled: current == nvml.DEVICE_MIG_ENABLE, Pending: current != pending}
	if !l.Enabled {
		return l, nil
	}
	profiles, err := readProfiles(device, total)
	if err != nil {
		return nil, err
	}
	for _, p := range profiles {
		if variants[p.Enum] == "" && len(p.Starts) > 0 {
			l.Profiles = append(l.Profiles, p.Profile)
		}
		instances, ret := device.GetGpuInstances(new(p.info))
		if ret == nvml.ERROR_NO_PERMISSION {
			return &mig.Layout{Enabled: true, Pending: l.Pending}, nil // and so nothing can be had
		}
		if ret != nvml.SUCCESS {
			return nil, fmt.Errorf("listing its %s partitions: %w", p.Name, ret)
		}
		for _, gi := range instances {
			// One that someone destroys meanwhile is left out.
			if info, ret := gi.GetInfo(); ret == nvml.SUCCESS {
				instance := mig.Instance{Profile: p.Profile, Start: int(info.Placement.Start), GI: int(info.Id)}
				instance.Profile.Size = cmp.Or(p.Size, int(info.Placement.Size))
				if partition := identify(device, gi, &instance); partition != nil {
					instance.Busy = busy(partition)
				}
				l.Instances = append(l.Instances, instance)
			}
		}
	}
	slices.SortFunc(l.Instances, func(a, b mig.Instance) int { return a.Start - b.Start })
	return l, nil
}

type profile struct {
	mig.Profile
	info nvml.GpuInstanceProfileInfo
}

func readProfiles(device nvml.Device, total share.Bytes) ([]profile, error) {
	var profiles []profile
	var mostSlices uint32
	for enum := range nvml.GPU_INSTANCE_PROFILE_COUNT {
		info, ret := device.GetGpuInstanceProfileInfo(enum)
		if ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.ERROR_INVALID_ARGUMENT || ret == nvml.ERROR_NO_PERMISSION {
			continue
		}
		var placements []nvml.GpuInstancePlacement
		if ret == nvml.SUCCESS {
			placements, ret = device.GetGpuInstancePossiblePlacements(&info)
		}
		// We cannot make a profile that has no placements, but someone else may have.
		if ret != nvml.SUCCESS && ret != nvml.ERROR_NO_PERMISSION && ret != nvml.ERROR_NOT_SUPPORTED {
			return nil, fmt.Errorf("reading its MIG profiles: %w", ret)
		}
		if info.InstanceCount == 0 {
			continue
		}
		memory := share.Bytes(info.MemorySizeMB) * share.MiB
		p := mig.Profile{Count: int(info.InstanceCount), Enum: enum, Profile: client.Profile{
			Name:   fmt.Sprintf("%dg.%dgb%s", info.SliceCount, nominalGB(memory, total), variants[enum]),
			Memory: memory,
		}}
		for _, placement := range placements {
			p.Starts, p.Size = append(p.Starts, int(placement.Start)), int(placement.Size)
		}
		profiles = append(profiles, profile{p, info})
		mostSlices = max(mostSlices, info.SliceCount)
	}
	for i, p := range profiles {
		profiles[i].Compute = share.Percent(math.Floor(10000*float64(p.info.SliceCount)/float64(mostSlices)) / 100)
	}
	slices.SortStableFunc(profiles, func(a, b profile) int { return mig.BySize(a.Profile, b.Profile) })
	return profiles, nil
}

// nominalGB is the figure in a profile's name: its eighths of the card, rounded up.
func nominalGB(memory, total share.Bytes) int {
	if total == 0 {
		return int(math.Ceil(float64(memory) / float64(share.GiB)))
	}
	eighths := math.Ceil(8 * float64(memory) / float64(total))
	return int(math.Round(eighths / 8 * math.Ceil(float64(total)/float64(share.GiB))))
}

// spanning gives the profile of the compute instance that takes all of a GPU instance.
func spanning(gi nvml.GpuInstance) (widest nvml.ComputeInstanceProfileInfo, ok bool) {
	for enum := range nvml.COMPUTE_INSTANCE_PROFILE_COUNT {
		info, ret := gi.GetComputeInstanceProfileInfo(enum, nvml.COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED)
		if ret == nvml.SUCCESS && info.MultiprocessorCount > widest.MultiprocessorCount {
			widest, ok = info, true
		}
	}
	return widest, ok
}

// identify fills in what an instance's compute instance tells, and gives its MIG
// device. It gives nil if no compute instance spans it.
func identify(device nvml.Device, gi nvml.GpuInstance, instance *mig.Instance) nvml.Device {
	profile, ok := spanning(gi)
	if !ok {
		return nil
	}
	if whole, ret := gi.GetComputeInstances(&profile); ret != nvml.SUCCESS || len(whole) != 1 {
		return nil
	}
	count, _ := device.GetMaxMigDeviceCount()
	for i := range count {
		handle, ret := device.GetMigDeviceHandleByIndex(i)
		if ret != nvml.SUCCESS {
			continue
		}
		if id, ret := handle.GetGpuInstanceId(); ret != nvml.SUCCESS || id != instance.GI {
			continue
		}
		ci, retID := handle.GetComputeInstanceId()
		uuid, retUUID := handle.GetUUID()
		if retID == nvml.SUCCESS && retUUID == nvml.SUCCESS {
			instance.CI, instance.UUID = ci, uuid
			return handle
		}
	}
	return nil
}
