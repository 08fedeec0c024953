package gpu

import (
	"errors"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Utilisation gives the part of the card that each process took lately, by pid.
// The figures are late and coarse. after is the cursor that the last call gave,
// or 0. It gives errors.ErrUnsupported where NVML has no such figures.
func (c *Card) Utilisation(after uint64) (byPID map[int]share.Percent, cursor uint64, err error) {
	if !c.driver.has("nvmlDeviceGetProcessUtilization") || blindness(c.driver.Version, c.driver.inHostNamespace) != nil {
		return nil, after, errors.ErrUnsupported
	}
	samples, ret := c.samples(after)
	switch ret {
	case nvml.SUCCESS:
	case nvml.ERROR_NOT_FOUND, nvml.ERROR_INSUFFICIENT_SIZE: // the next call gets them
		return nil, after, nil
	case nvml.ERROR_NOT_SUPPORTED, nvml.ERROR_NO_PERMISSION:
		return nil, after, errors.ErrUnsupported
	default:
		return nil, after, ret
	}
	byPID, cursor = map[int]share.Percent{}, after
	counts := map[int]share.Percent{}
	for _, s := range samples {
		if s.Pid == 0 || s.SmUtil > 100 {
			continue // NVML pads its answer with garbage
		}
		pid := int(s.Pid)
		counts[pid]++
		byPID[pid] += (share.Percent(s.SmUtil) - byPID[pid]) / counts[pid]
		cursor = max(cursor, s.TimeStamp)
	}
	// A garbage timestamp must not hide every later sample.
	return byPID, min(cursor, uint64(time.Now().UnixMicro())), nil
}

// Busy gives the part of NVML's last sampling period in which the card ran a kernel. known is false where NVML cannot tell.
func (c *Card) Busy() (busy share.Percent, known bool) {
	if !c.driver.has("nvmlDeviceGetUtilizationRates") {
		return 0, false
	}
	rates, ret := c.device.GetUtilizationRates()
	return share.Percent(min(rates.Gpu, 100)), ret == nvml.SUCCESS
}

// samples survives go-nvml, which slices past its buffer if their number grows between its two calls.
func (c *Card) samples(after uint64) (samples []nvml.ProcessUtilizationSample, ret nvml.Return) {
	defer func() {
		if recover() != nil {
			samples, ret = nil, nvml.ERROR_INSUFFICIENT_SIZE
		}
	}()
	return c.device.GetProcessUtilization(after)
}
