package gpu

import (
	"errors"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/mig/instances"
)

// migFunctions are those that this file and package instances call.
const migFunctions = `DeviceGetMigMode DeviceSetMigMode DeviceGetGpuInstanceProfileInfo DeviceGetGpuInstancePossiblePlacements
	DeviceGetGpuInstances DeviceCreateGpuInstanceWithPlacement DeviceGetMaxMigDeviceCount DeviceGetMigDeviceHandleByIndex
	DeviceGetGpuInstanceId DeviceGetComputeInstanceId GpuInstanceGetInfo GpuInstanceDestroy ComputeInstanceDestroy
	GpuInstanceGetComputeInstanceProfileInfo GpuInstanceGetComputeInstances GpuInstanceCreateComputeInstance`

// Layout gives the card's partitioning, or nil if it can have none.
func (c *Card) Layout() (*mig.Layout, error) {
	if c.driver.lacksForMIG == "" {
		return instances.Read(c.device, c.Total, c.driver.busy)
	}
	if current, _ := c.migMode(); current == nvml.DEVICE_MIG_ENABLE {
		return nil, fmt.Errorf("it is in MIG mode, and this driver's NVML has no %s", c.driver.lacksForMIG)
	}
	return nil, nil //nolint:nilnil // the driver is older than MIG
}

// busy reports whether a live process may be using a MIG device.
func (d *Driver) busy(partition nvml.Device) bool {
	processes, err := d.newLister(partition).InUse(nil)
	return err != nil || slices.ContainsFunc(processes, func(h Holding) bool { return !errors.Is(unix.Kill(h.PID, 0), unix.ESRCH) })
}

// migMode gives DEVICE_MIG_DISABLE twice where NVML cannot tell.
func (c *Card) migMode() (current, pending int) {
	if c.driver.has("nvmlDeviceGetMigMode") {
		if current, pending, ret := c.device.GetMigMode(); ret == nvml.SUCCESS {
			return current, pending
		}
	}
	return nvml.DEVICE_MIG_DISABLE, nvml.DEVICE_MIG_DISABLE
}

// pendingMode describes a change of MIG mode that is not yet in effect, which can leave a card unusable.
func (c *Card) pendingMode() error {
	if current, pending := c.migMode(); current == pending {
		return nil
	}
	const cause = "its MIG mode changes only at its next reset"
	if activation := nvml.Return(c.activation.Load()); activation != nvml.SUCCESS {
		return fmt.Errorf("%s (the driver said: %w)", cause, activation)
	}
	return errors.New(cause)
}

// CreatePartition is instances.Create on this card. Like the two below, it blocks until the driver has done.
func (c *Card) CreatePartition(p mig.Profile, start int) (mig.Instance, error) {
	return instances.Create(c.device, p, start)
}

// DestroyPartition is instances.Destroy on this card.
func (c *Card) DestroyPartition(instance mig.Instance) error {
	return instances.Destroy(c.device, instance)
}

// SetMIGMode asks for a mode. If it succeeds, the mode is either in force or pending.
func (c *Card) SetMIGMode(enabled bool) error {
	mode := nvml.DEVICE_MIG_DISABLE
	if enabled {
		mode = nvml.DEVICE_MIG_ENABLE
	}
	activation, ret := c.device.SetMigMode(mode)
	c.activation.Store(int32(activation))
	c.readMinor()
	if ret != nvml.SUCCESS {
		return ret
	}
	return nil
}
