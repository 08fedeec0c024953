package simgpu

// #include "state.h"
import "C"

import (
	"slices"
	"time"
)

// Knobs is what may change while a node runs. Sizes are in bytes.
type Knobs struct {
	// ModuleCost is the memory that a module takes in a context at its first launch.
	ModuleCost uint64
	// ContextTime is how long making a context takes. Its memory appears half way.
	ContextTime time.Duration
	// AllocTime is how long taking memory from the card, or giving it back, takes.
	AllocTime time.Duration
	// ReturnDelay is how long a dead process keeps its memory.
	ReturnDelay time.Duration
	// HideDead drops a dead process from NVML's lists at once, and not when its memory returns.
	HideDead bool
	// ForksKeepMemory keeps a dead process listed, with its memory, until the children that it
	// forked have ended or called exec, as they hold copies of its descriptors of the driver.
	ForksKeepMemory bool
	// DriverUnloaded makes nvmlInit fail with DRIVER_NOT_LOADED, as before the kernel module loads.
	DriverUnloaded bool
	// ListTime is the CPU time of each call that lists a card's processes. Nobody gets more of the
	// card's memory meanwhile. UsedTime is that of reading the card's used memory.
	ListTime, UsedTime time.Duration
	// MIGTime is how long making or destroying a GPU instance takes.
	MIGTime time.Duration
	// A checkpoint takes CheckpointTime and CheckpointPerGiB for each GiB, and a restore RestorePerGiB for each.
	CheckpointTime, CheckpointPerGiB, RestorePerGiB time.Duration
	// CheckpointsFail makes each checkpoint fail, and leave its process locked and whole.
	CheckpointsFail bool
	// Turn is how long a context may keep the card, and Switch what passing it to another costs.
	Turn, Switch time.Duration
	// EventTime is what recording a timed event takes, both of the caller and of the card.
	EventTime time.Duration
	// EventsSkipTurn stamps an event on an idle context at once, without a wait for its turn.
	EventsSkipTurn bool
	// SamplePeriod is the window of NVML's utilisation, which is published one window late.
	SamplePeriod time.Duration
	// Cards is in NVML's order.
	Cards []CardKnobs
}

// CardKnobs is what may change about one card.
type CardKnobs struct {
	// ContextCost is the memory that each new context takes.
	ContextCost uint64
	Health      Health
	// NoDeviceMemory makes NVML answer NOT_SUPPORTED for the card's memory, as on a GB10.
	NoDeviceMemory bool
	// NoProcessMemory makes each process's memory all ones, as under WSL2.
	NoProcessMemory bool
	// ListGrowth makes a process list need this many more entries than it turns out to fill and
	// than INSUFFICIENT_SIZE first asked for, as if processes came and went between the calls.
	ListGrowth uint32
	// SampleGrowth makes the utilisation samples that many more than NVML has just said they are.
	SampleGrowth uint32
	// ListError is the code with which listing processes fails, while all else works.
	ListError   uint32
	ComputeMode ComputeMode
	// NeedsReset makes CUDA fail while NVML answers, as after an uncorrectable ECC error. Setting it
	// raises Xid 48, and the recovery action is a reset until it is cleared.
	NeedsReset bool
	// NoRecoveryField makes NVML not know the recovery action, as on an older driver.
	NoRecoveryField bool
	// PinnedCounts makes pinned host memory count in its process's figure, as it may on a GB10.
	PinnedCounts bool
	// MIGStuck holds each call that makes or destroys a GPU instance until it is cleared. The call
	// then takes effect, whether or not its caller still lives. All other calls go on working.
	MIGStuck bool
	// NoPlacements names the profiles whose possible placements are NOT_SUPPORTED.
	NoPlacements []string
}

// ComputeMode is how many processes may have a context on a card.
type ComputeMode uint32

// The compute modes, with NVML's values.
const (
	DefaultMode      ComputeMode = 0
	Prohibited       ComputeMode = 2
	ExclusiveProcess ComputeMode = 3
)

// Health is whether a card answers.
type Health uint32

// A Lost card fails every call. NVML's calls on a Hung one block until it is no longer hung.
const (
	Healthy Health = C.HEALTHY
	Lost    Health = C.LOST
	Hung    Health = C.HUNG
)

const eventTime = 2500 * time.Nanosecond

func defaultKnobs(models []model, instant bool) Knobs {
	k := Knobs{
		ModuleCost: 2 * MiB, ContextTime: 4 * time.Millisecond, AllocTime: 2 * time.Microsecond,
		ReturnDelay: 100 * time.Millisecond, Turn: time.Millisecond, Switch: 50 * time.Microsecond,
		EventTime: eventTime, SamplePeriod: time.Second / 6,
		CheckpointTime: 300 * time.Millisecond, CheckpointPerGiB: time.Second << 30 / 2_500_000_000, RestorePerGiB: time.Second << 30 / 5_000_000_000,
	}
	if instant {
		k.ContextTime, k.AllocTime, k.EventTime = 0, 0, 0
	}
	for _, m := range models {
		k.Cards = append(k.Cards, CardKnobs{ContextCost: m.context * MiB})
	}
	return k
}

// SetContextCost sets every card's ContextCost.
func (k *Knobs) SetContextCost(bytes uint64) {
	for i := range k.Cards {
		k.Cards[i].ContextCost = bytes
	}
}

// SetRealCosts gives NVML's calls and events the times that others have measured on real cards.
func (k *Knobs) SetRealCosts() {
	k.ListTime, k.UsedTime, k.EventTime = 4500*time.Microsecond, 12*time.Microsecond, eventTime
}

// SetFastCheckpoints makes checkpoints and restores twenty times as fast as a real driver's.
func (k *Knobs) SetFastCheckpoints() {
	k.CheckpointTime, k.CheckpointPerGiB, k.RestorePerGiB = 15*time.Millisecond, 20*time.Millisecond, 10*time.Millisecond
}

// RaiseXid sends an Xid error to those who wait for a card's events, and changes nothing else.
func (n *Node) RaiseXid(cardIndex int, xid uint32) error {
	return n.onCard(cardIndex, func(c *card) error {
		c.raise(xid)
		return nil
	})
}

func (c *card) raise(xid uint32) {
	store64(&c.shared.xid, (load64(&c.shared.xid)>>32+1)<<32|uint64(xid))
}

// Tune calls change on the node's knobs, and every process sees the result at once.
// A process that ended before the call ended under the old knobs.
func (n *Node) Tune(change func(*Knobs)) {
	n.locked(func() {
		n.settle()
		change(&n.knobs)
		n.publishKnobs()
	})
}

func (n *Node) publishKnobs() {
	k, shared := &n.knobs, &n.state.knobs
	store64(&shared.module_cost, k.ModuleCost)
	store64(&shared.context_ns, uint64(max(k.ContextTime, 0)))
	store64(&shared.alloc_ns, uint64(max(k.AllocTime, 0)))
	store64(&shared.turn_ns, uint64(max(k.Turn, time.Microsecond)))
	store64(&shared.switch_ns, uint64(max(k.Switch, 0)))
	store64(&shared.event_ns, uint64(max(k.EventTime, 0)))
	storeBool(&shared.events_skip_turn, k.EventsSkipTurn)
	storeBool(&shared.driver_unloaded, k.DriverUnloaded)
	storeBool(&shared.forks_keep_memory, k.ForksKeepMemory)
	store64(&shared.list_ns, uint64(max(k.ListTime, 0)))
	store64(&shared.used_ns, uint64(max(k.UsedTime, 0)))
	store64(&shared.checkpoint_ns, uint64(max(k.CheckpointTime, 0)))
	store64(&shared.checkpoint_gib_ns, uint64(max(k.CheckpointPerGiB, 0)))
	store64(&shared.restore_gib_ns, uint64(max(k.RestorePerGiB, 0)))
	storeBool(&shared.checkpoints_fail, k.CheckpointsFail)
	for i, c := range n.cards {
		c.publishKnobs(&k.Cards[i])
	}
}

func (c *card) publishKnobs(k *CardKnobs) {
	const doubleBitECC = 48
	s := c.shared
	store64(&s.context_cost, k.ContextCost)
	store32(&s.health, uint32(k.Health))
	storeBool(&s.no_device_memory, k.NoDeviceMemory)
	storeBool(&s.no_process_memory, k.NoProcessMemory)
	store32(&s.list_growth, k.ListGrowth)
	store32(&s.sample_growth, k.SampleGrowth)
	store32(&s.list_error, k.ListError)
	store32(&s.compute_mode, uint32(k.ComputeMode))
	storeBool(&s.no_recovery_field, k.NoRecoveryField)
	storeBool(&s.pinned_counts, k.PinnedCounts)
	if k.NeedsReset && s.recovery_action == 0 {
		c.raise(doubleBitECC)
	}
	storeBool(&s.recovery_action, k.NeedsReset) // 1 is NVML_GPU_RECOVERY_ACTION_GPU_RESET
	var unplaced uint32
	for i, p := range c.profiles {
		if slices.Contains(k.NoPlacements, p.name) {
			unplaced |= 1 << i
		}
	}
	store32(&s.no_placements, unplaced)
}
