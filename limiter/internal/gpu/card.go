package gpu

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Timeout is how long NVML may take over a card before the card counts as hung.
const Timeout = 2 * time.Second

// ErrHung means that a call into NVML has not come back.
var ErrHung = errors.New("NVML does not answer for it")

// Card is one GPU. Its exported fields never change. Its methods call NVML, and
// those that take no context block for as long as the card hangs.
type Card struct {
	Index int
	UUID  string
	Name  string
	// Bus rises with the card's PCI address.
	Bus uint64
	// Distances is as in client.GPUStatus.
	Distances []int
	// Total is 0 where NVML cannot tell. Reserved is the driver's own part of it.
	Total    share.Bytes
	Reserved share.Bytes
	// Err is why the card could not be examined. Only Index is set then.
	Err error

	driver *Driver
	device nvml.Device
	minor  atomic.Int32
	// activation is what the driver last said of putting a new MIG mode into effect.
	activation atomic.Int32
}

// findCards examines all cards at once, so that a hung one delays no other.
func findCards(d *Driver, count int) []*Card {
	// A card that is not in persistence mode takes seconds to wake.
	const wakeTime = 20 * time.Second
	cards := make([]*Card, count)
	var all sync.WaitGroup
	for i := range cards {
		all.Go(func() {
			card, err := Await(context.Background(), wakeTime, func() (*Card, error) { return examine(d, i) })
			if err != nil {
				card = &Card{Index: i, Err: err}
			}
			cards[i] = card
		})
	}
	all.Wait()
	return cards
}

func examine(d *Driver, index int) (*Card, error) {
	c := &Card{Index: index, driver: d}
	var ret nvml.Return
	if c.device, ret = d.NVML.DeviceGetHandleByIndex(index); ret != nvml.SUCCESS {
		return nil, ret
	}
	if c.UUID, ret = c.device.GetUUID(); ret != nvml.SUCCESS {
		return nil, ret
	}
	if c.Name, ret = c.device.GetName(); ret != nvml.SUCCESS {
		return nil, ret
	}
	if pci, ret := c.device.GetPciInfo(); ret == nvml.SUCCESS {
		c.Bus = uint64(pci.Domain)<<32 | uint64(pci.Bus)<<16 | uint64(pci.Device)
	}
	c.readMinor()
	memory, ret := c.memory()
	if ret != nvml.SUCCESS && ret != nvml.ERROR_NOT_SUPPORTED {
		return nil, ret
	}
	c.Total, c.Reserved = share.Bytes(memory.Total), share.Bytes(memory.Reserved)
	return c, nil
}

// DeviceMinor gives the N of the card's /dev/nvidiaN, or -1. A change of MIG mode can move it.
func (c *Card) DeviceMinor() int {
	return int(c.minor.Load())
}

func (c *Card) readMinor() {
	minor, ret := c.device.GetMinorNumber()
	if ret != nvml.SUCCESS {
		minor = -1 // WSL has no such nodes
	}
	c.minor.Store(int32(minor))
}

func (c *Card) String() string {
	if c.Name == "" {
		return fmt.Sprintf("GPU %d", c.Index)
	}
	return fmt.Sprintf("GPU %d (%s)", c.Index, devices.Short(c.Name))
}

func (c *Card) memory() (nvml.Memory_v2, nvml.Return) {
	if c.driver.has("nvmlDeviceGetMemoryInfo_v2") {
		return c.device.GetMemoryInfo_v2()
	}
	old, ret := c.device.GetMemoryInfo()
	return nvml.Memory_v2{Total: old.Total, Used: old.Used}, ret
}

// Used gives the card's used memory, less the driver's own. It costs a few
// hundredths of what a listing does. known is false where NVML cannot tell.
func (c *Card) Used() (used share.Bytes, known bool, err error) {
	memory, ret := c.memory()
	if ret != nvml.SUCCESS && ret != nvml.ERROR_NOT_SUPPORTED {
		return 0, false, ret
	}
	return share.Bytes(memory.Used), ret == nvml.SUCCESS, nil
}

// SetCgroupLimit has the driver itself hold a cgroup v2 to a cap. It gives
// errors.ErrUnsupported where the driver or the card cannot, and ErrHung
// rather than block.
func (c *Card) SetCgroupLimit(ctx context.Context, dir string, limit share.Bytes) error {
	if !c.driver.has("nvmlDeviceSetMemoryLimits_v1") {
		return errors.ErrUnsupported
	}
	ret, err := Await(ctx, Timeout, func() (nvml.Return, error) {
		// A soft limit would become the cgroup's dmem.min, a protection that can outlast the tenant.
		return c.device.SetMemoryLimits_v1(dir, 0, uint64(limit)), nil
	})
	switch {
	case err != nil || ret == nvml.SUCCESS:
		return err
	case ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.ERROR_FUNCTION_NOT_FOUND:
		return errors.ErrUnsupported
	default:
		return ret
	}
}

// Await gives the result of a call into NVML, ErrHung after limit, or the
// error of ctx. The call then goes on, because nothing can interrupt it.
func Await[T any](ctx context.Context, limit time.Duration, call func() (T, error)) (T, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, ErrHung)
	defer cancel()
	var result, none T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = call()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}
