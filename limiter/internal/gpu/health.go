package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Condition is the state of a card that answers.
type Condition struct {
	// Withheld is why it should take no new shares, in the form "cause; fix".
	Withheld error
	// Exclusive means that its compute mode allows one context at a time.
	Exclusive bool
}

// fatalXids are the errors that leave a card unfit for work: uncorrectable and
// uncontained memory errors, and failures of its firmware, its NVLink or its bus.
var fatalXids = []uint64{48, 62, 64, 74, 79, 95, 119, 120, 140}

// Inspector reads a card's condition, for one goroutine.
type Inspector struct {
	card *Card
	// events is for drivers that name no recovery action. It is nil until needed.
	events     nvml.EventSet
	registered bool
	xid        error // the first fatal one; only a reset clears it, and that needs us stopped
}

// NewInspector calls nothing that can block.
func (c *Card) NewInspector() *Inspector {
	return &Inspector{card: c}
}

// Inspect gives the card's condition now, and reads its device minor again.
func (in *Inspector) Inspect() (Condition, error) {
	c := in.card
	mode, ret := c.device.GetComputeMode()
	if ret != nvml.SUCCESS && ret != nvml.ERROR_NOT_SUPPORTED {
		return Condition{}, ret
	}
	c.readMinor()
	condition := Condition{Exclusive: mode == nvml.COMPUTEMODE_EXCLUSIVE_PROCESS || mode == nvml.COMPUTEMODE_EXCLUSIVE_THREAD}
	if cause := cmp.Or(in.fault(), c.pendingMode()); cause != nil {
		condition.Withheld = fmt.Errorf("%w; reboot, or stop the daemon and all that uses the card and run `nvidia-smi --gpu-reset -i %d`", cause, c.Index)
	} else if mode == nvml.COMPUTEMODE_PROHIBITED {
		condition.Withheld = fmt.Errorf("its compute mode is PROHIBITED; run `nvidia-smi -i %d -c DEFAULT`", c.Index)
	}
	return condition, nil
}

// fault says why the card needs a reset, or gives nil.
func (in *Inspector) fault() error {
	action, known := in.card.recoveryAction()
	if !known {
		return in.xidFault()
	}
	switch action {
	case nvml.GPU_RECOVERY_ACTION_NONE, nvml.GPU_RECOVERY_ACTION_DRAIN_P2P, nvml.GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN:
		return nil // the last two concern only its traffic with other cards
	case nvml.GPU_RECOVERY_ACTION_NODE_REBOOT, nvml.GPU_RECOVERY_ACTION_SYSTEM_REBOOT:
		return errors.New("the driver says that it needs a reboot of the node, and a reset will not do")
	default:
		return errors.New("the driver says that it needs a reset")
	}
}

func (c *Card) recoveryAction() (action nvml.DeviceGpuRecoveryAction, known bool) {
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
	if !c.driver.has("nvmlDeviceGetFieldValues") || c.device.GetFieldValues(fields) != nvml.SUCCESS {
		return 0, false
	}
	// The value is a union, and each action fits the first byte of whichever member holds it.
	return nvml.DeviceGpuRecoveryAction(fields[0].Value[0]), nvml.Return(fields[0].NvmlReturn) == nvml.SUCCESS
}

// xidFault gives the first fatal error since its first call. The driver queues them, so no thread has to wait.
func (in *Inspector) xidFault() error {
	d := in.card.driver
	if in.events == nil && firstMissing("EventSetCreate EventSetWait DeviceRegisterEvents", d.NVML.Extensions().LookupSymbol) == "" {
		if set, ret := d.NVML.EventSetCreate(); ret == nvml.SUCCESS {
			in.events, in.registered = set, in.card.device.RegisterEvents(nvml.EventTypeXidCriticalError, set) == nvml.SUCCESS
		}
	}
	for in.registered && in.xid == nil {
		event, ret := in.events.Wait(0)
		if ret != nvml.SUCCESS {
			break
		}
		if slices.Contains(fatalXids, event.EventData) {
			in.xid = fmt.Errorf("it needs a reset after Xid error %d", event.EventData)
		}
	}
	return in.xid
}

// Close frees what the inspector holds in NVML.
func (in *Inspector) Close() {
	if in.events != nil && in.card.driver.has("nvmlEventSetFree") {
		_ = in.events.Free()
	}
}
