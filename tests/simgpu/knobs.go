package simgpu

// #include "state.h"
import "C"

import "time"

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
	// Turn is how long a context may keep the card, and Switch what passing it to another costs.
	Turn, Switch time.Duration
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
}

// Health is whether a card answers.
type Health uint32

// A Lost card fails every call. NVML's calls on a Hung one block until it is no longer hung.
const (
	Healthy Health = C.HEALTHY
	Lost    Health = C.LOST
	Hung    Health = C.HUNG
)

func defaultKnobs(models []model, instant bool) Knobs {
	k := Knobs{
		ModuleCost: 2 * MiB, ContextTime: 4 * time.Millisecond, AllocTime: 2 * time.Microsecond,
		ReturnDelay: 100 * time.Millisecond, Turn: 2 * time.Millisecond, Switch: 50 * time.Microsecond,
		SamplePeriod: time.Second / 6,
	}
	if instant {
		k.ContextTime, k.AllocTime = 0, 0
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
	storeBool(&shared.events_skip_turn, k.EventsSkipTurn)
	for i, c := range n.cards {
		store64(&c.shared.context_cost, k.Cards[i].ContextCost)
		store32(&c.shared.health, uint32(k.Cards[i].Health))
		storeBool(&c.shared.no_device_memory, k.Cards[i].NoDeviceMemory)
		storeBool(&c.shared.no_process_memory, k.Cards[i].NoProcessMemory)
		store32(&c.shared.list_growth, k.Cards[i].ListGrowth)
	}
}
