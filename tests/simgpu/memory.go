package simgpu

// #include "state.h"
import "C"

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	unit       = 1 << C.UNIT_SHIFT
	noInstance = C.NO_INSTANCE
	// What an instant node grants beyond a request, so that the next ones need not ask.
	instantSlack = 256 * MiB / unit
)

// List is a set of NVML's process lists.
type List uint32

// The lists that a process can be in.
const (
	Compute  List = C.LIST_COMPUTE
	Graphics List = C.LIST_GRAPHICS
	MPS      List = C.LIST_MPS
	// Unlisted memory is in the card's total alone, as that of another pid namespace is.
	Unlisted List = 0
)

type card struct {
	model
	index, minor int
	uuid         string
	shared       *C.struct_card
	accounts     []*account       // as in shared.accounts; nil where unused
	granted      map[int]uint64   // units, by instance
	limits       map[uint64]limit // by cgroup inode
	finished     map[int]Work     // by pid, of contexts that have gone
	nextSample   uint32
	migCalls     int // that are being delayed
}

type account struct {
	card           *card
	process        *process
	index          int
	shared         *C.struct_account
	instance, part int
	granted        uint64 // units: both halves of shared.units
	exported       uint64 // units that outlive the process while others refer to them
	returned       bool   // the process is dead, and only exported memory is left
	cgroups        []uint64
	lanes          []uint32
	closedLanes    Work
	sampledBusy    time.Duration
	nextSample     uint32
}

func (a *account) held() uint64 { return load64(&a.shared.units) >> 32 * unit }

func (c *card) eachAccount(yield func(*account) bool) {
	for _, a := range c.accounts {
		if a != nil && !yield(a) {
			return
		}
	}
}

// admits says whether the card's compute mode lets one more process use it.
func (c *card) admits() bool {
	switch ComputeMode(c.shared.compute_mode) {
	case Prohibited:
		return false
	case ExclusiveProcess:
		return !slices.ContainsFunc(c.accounts, func(a *account) bool { return a != nil && !a.process.dead })
	default:
		return true
	}
}

func (c *card) openAccount(p *process, instance, part int, lists List) (*account, uint32) {
	if p.serial == 0 || p.accounts[c.index] != nil || !c.offers(instance, part) {
		return nil, C.REFUSED_ARGUMENT
	}
	index := slices.Index(c.accounts, nil)
	if index < 0 {
		if index = len(c.accounts); index == C.MAX_ACCOUNTS {
			return nil, C.REFUSED_RESOURCES
		}
		c.accounts = append(c.accounts, nil)
	}
	a := &account{
		card: c, process: p, index: index, shared: &c.shared.accounts[index],
		instance: instance, part: part,
	}
	*a.shared = C.struct_account{
		pid: C.uint32_t(p.pid), lists: C.uint32_t(lists),
		instance: C.int32_t(instance), compute_instance: C.int32_t(part),
	}
	store64(&a.shared.serial, p.serial)
	store32(&c.shared.account_count, uint32(len(c.accounts)))
	c.accounts[index], p.accounts[c.index] = a, a
	return a, C.GRANTED
}

// resize changes both halves of the account's word in one step, as its process may at any time.
func (a *account) resize(change func(held, slack uint64) (uint64, uint64)) {
	for {
		old := load64(&a.shared.units)
		held, slack := change(old>>32, old&(1<<32-1))
		if atomic.CompareAndSwapUint64((*uint64)(&a.shared.units), old, held<<32|slack) {
			a.card.granted[a.instance] += held + slack - a.granted
			a.granted = held + slack
			return
		}
	}
}

func (a *account) dropSlack() {
	a.resize(func(held, _ uint64) (uint64, uint64) { return held, 0 })
}

func (c *card) dropSlack() {
	for a := range c.eachAccount {
		a.dropSlack()
	}
}

// room is how many units of the account's card or partition are granted to nobody.
func (a *account) room() uint64 {
	c := a.card
	capacity := c.total - c.reserved
	if a.instance != noInstance {
		capacity = uint64(c.profiles[c.shared.instances[a.instance].profile].mb)
	}
	return capacity*MiB/unit - c.granted[a.instance]
}

func (n *Node) grow(a *account, units uint64) bool {
	c := a.card
	a.dropSlack()
	if units > a.room() {
		n.settle()
		c.dropSlack()
	}
	if a.process.dead || units > a.room() || units > c.roomUnderLimits(a.process.pid)/unit {
		return false
	}
	var extra uint64
	if n.config.Instant && len(c.limits) == 0 {
		extra = min(instantSlack, a.room()-units)
	}
	a.resize(func(held, slack uint64) (uint64, uint64) { return held + units, slack + extra })
	return true
}

// bury stops a dead process's work at once, and gives back its memory after the delay.
func (n *Node) bury(p *process) {
	if p.dead {
		return
	}
	p.dead = true
	if len(p.accounts) == 0 {
		return
	}
	for _, a := range p.accounts {
		for len(a.lanes) > 0 {
			n.closeLane(a, a.lanes[0])
		}
		storeBool(&a.shared.hidden, n.knobs.HideDead)
	}
	if n.knobs.ReturnDelay <= 0 {
		n.returnMemory(p)
		return
	}
	time.AfterFunc(n.knobs.ReturnDelay, func() { n.locked(func() { n.returnMemory(p) }) })
}

func (n *Node) returnMemory(p *process) {
	for _, a := range p.accounts {
		a.returned = true
		storeBool(&a.shared.hidden, true)
		store64(&a.shared.managed, 0)
		a.resize(func(_, _ uint64) (uint64, uint64) { return a.exported, 0 })
		n.closeIfEmpty(a)
	}
}

func (n *Node) closeIfEmpty(a *account) {
	if !a.returned || a.exported > 0 {
		return
	}
	c, p := a.card, a.process
	store64(&a.shared.serial, 0)
	c.accounts[a.index] = nil
	delete(p.accounts, c.index)
	if len(p.accounts) == 0 {
		n.discard(p.serial<<C.BACKING_SHIFT%backingSize, 1<<C.BACKING_SHIFT)
	}
}

// discard frees the host's memory behind part of the backing file. Failing only wastes that.
func (n *Node) discard(offset, size uint64) {
	_ = unix.Fallocate(int(n.backing.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE,
		int64(offset), int64(size))
}

// Hold lists a pid on a card with that much memory, as if it used the card through something other
// than CUDA, until release is called. The node does not notice that process's death.
func (n *Node) Hold(cardIndex, pid int, bytes uint64, lists List) (release func(), err error) {
	p := &process{pid: pid, accounts: map[int]*account{}}
	err = n.onCard(cardIndex, func(c *card) error {
		n.serial++
		p.serial = n.serial
		a, _ := c.openAccount(p, noInstance, noInstance, lists)
		if a == nil {
			return fmt.Errorf("card %d takes no more processes, or is in MIG mode", cardIndex)
		}
		if !n.grow(a, bytes/unit+min(bytes%unit, 1)) {
			n.returnMemory(p)
			return fmt.Errorf("card %d has no room for %d bytes", cardIndex, bytes)
		}
		store32(&a.shared.contexts, 1)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { n.locked(func() { n.bury(p) }) }), nil
}
