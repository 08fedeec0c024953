package instances

import (
	"errors"
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/limiter/internal/mig"
)

// ErrNothingMade is in the error of a Create that left the card as it was.
var ErrNothingMade = errors.New("no partition was made")

// Create makes a GPU instance and the compute instance that spans it.
func Create(device nvml.Device, p mig.Profile, start int) (mig.Instance, error) {
	instance := mig.Instance{Profile: p, Start: start}
	info, ret := device.GetGpuInstanceProfileInfo(p.Enum)
	if ret != nvml.SUCCESS {
		return instance, fmt.Errorf("%w: %w", ErrNothingMade, ret)
	}
	gi, ret := device.CreateGpuInstanceWithPlacement(&info, &nvml.GpuInstancePlacement{Start: uint32(start), Size: uint32(p.Size)})
	if ret != nvml.SUCCESS {
		return instance, fmt.Errorf("%w: %w", ErrNothingMade, ret)
	}
	made, ret := gi.GetInfo()
	if ret != nvml.SUCCESS {
		return instance, fmt.Errorf("reading the new GPU instance: %w", ret)
	}
	instance.GI = int(made.Id)
	profile, ok := spanning(gi)
	if !ok {
		return instance, errors.New("NVML offers no compute instance for it")
	}
	if _, ret := gi.CreateComputeInstance(&profile); ret != nvml.SUCCESS {
		return instance, fmt.Errorf("making its compute instance: %w", ret)
	}
	if identify(device, gi, &instance) == nil {
		return instance, errors.New("NVML gives no UUID for it")
	}
	return instance, nil
}

// Destroy undoes Create, however far that got. The driver refuses while a process uses the partition.
func Destroy(device nvml.Device, instance mig.Instance) error {
	profile, ret := device.GetGpuInstanceProfileInfo(instance.Profile.Enum)
	if ret != nvml.SUCCESS {
		return ret
	}
	instances, ret := device.GetGpuInstances(&profile)
	if ret != nvml.SUCCESS {
		return ret
	}
	for _, gi := range instances {
		if info, ret := gi.GetInfo(); ret != nvml.SUCCESS || int(info.Placement.Start) != instance.Start {
			continue
		}
		if profile, ok := spanning(gi); ok {
			whole, _ := gi.GetComputeInstances(&profile) // if any is left, the last step fails
			for _, ci := range whole {
				if ret := ci.Destroy(); ret != nvml.SUCCESS {
					return ret
				}
			}
		}
		if ret := gi.Destroy(); ret != nvml.SUCCESS {
			return ret
		}
	}
	return nil
}
