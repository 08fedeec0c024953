package simgpu

// #include "state.h"
import "C"

import (
	"fmt"
	"math/bits"
	"slices"
	"time"
)

// Instance is a GPU instance.
type Instance struct {
	ID, Start, Size int
	Profile         string
	// UUIDs has one for each of its compute instances.
	UUIDs []string
}

const anywhere = -1

func (c *card) inMIGMode() bool { return c.shared.mig_mode != 0 }

func (c *card) liveInstance(id uint64) *C.struct_instance {
	if id >= C.MAX_INSTANCES || c.shared.instances[id].live == 0 {
		return nil
	}
	return &c.shared.instances[id]
}

// offers says whether a process can work on that compute instance, or on the card as a whole.
func (c *card) offers(instance, part int) bool {
	if instance == noInstance {
		return !c.inMIGMode()
	}
	gi := c.liveInstance(uint64(instance))
	return gi != nil && uint(part) < C.MAX_SLICES && gi.parts[part].live != 0
}

func (c *card) instances() (all []Instance) {
	for id := range int(C.MAX_INSTANCES) {
		gi := c.liveInstance(uint64(id))
		if gi == nil {
			continue
		}
		p := c.profiles[gi.profile]
		instance := Instance{ID: id, Start: int(gi.start), Size: int(p.size), Profile: p.name}
		for i := range gi.parts {
			if gi.parts[i].live != 0 {
				instance.UUIDs = append(instance.UUIDs, C.GoString(&gi.parts[i].uuid[0]))
			}
		}
		all = append(all, instance)
	}
	return all
}

func (c *card) busy() bool {
	return slices.ContainsFunc(c.accounts, func(a *account) bool { return a != nil })
}

// setMIGMode answers with the activation status.
func (c *card) setMIGMode(on bool) answer {
	status := uint64(C.GRANTED)
	switch {
	case on == c.inMIGMode():
	case len(c.instances()) > 0 || (c.switchesLive && c.busy()):
		return answer{refusal: C.REFUSED_IN_USE, words: words{C.REFUSED_IN_USE}}
	case c.switchesLive:
		storeBool(&c.shared.mig_mode, on)
	case c.busy():
		status = C.REFUSED_IN_USE
	default:
		status = C.REFUSED_RESET_REQUIRED
	}
	storeBool(&c.shared.mig_pending, on)
	return answer{words: words{status}}
}

// delayMIG takes the time that the knobs give to a change of a card's instances.
func (n *Node) delayMIG(cardIndex int) {
	if cardIndex >= len(n.cards) {
		return
	}
	c, start := n.cards[cardIndex], time.Now()
	n.locked(func() { c.migCalls++ })
	defer n.locked(func() { c.migCalls-- })
	for {
		waits := false
		n.locked(func() { waits = n.knobs.Cards[cardIndex].MIGStuck || time.Since(start) < n.knobs.MIGTime })
		if !waits {
			return
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// SwapMinors exchanges the device minors of two cards, as a change of MIG mode may.
func (n *Node) SwapMinors(a, b int) {
	n.locked(func() {
		one, other := n.cards[a], n.cards[b]
		one.minor, other.minor = other.minor, one.minor
		store32(&one.shared.minor, uint32(one.minor))
		store32(&other.shared.minor, uint32(other.minor))
	})
}

func span(start, size uint32) uint32 { return (1<<size - 1) << start }

func (n *Node) createInstance(c *card, profileIndex uint64, start int) answer {
	if !c.inMIGMode() || profileIndex >= uint64(len(c.profiles)) {
		return refuse(C.REFUSED_UNSUPPORTED)
	}
	p := c.profiles[profileIndex]
	starts := p.starts
	if start != anywhere {
		if starts = []uint32{uint32(start)}; !slices.Contains(p.starts, starts[0]) {
			return refuse(C.REFUSED_ARGUMENT)
		}
	}
	var taken, alike uint32
	for _, other := range c.instances() {
		taken |= span(uint32(other.Start), uint32(other.Size))
		if other.Profile == p.name {
			alike++
		}
	}
	free := slices.IndexFunc(starts, func(at uint32) bool { return span(at, p.size)&taken == 0 })
	if free < 0 || alike == p.count {
		return refuse(C.REFUSED_RESOURCES)
	}
	// Ids number the halves, quarters and eighths of the card, as a heap numbers a tree.
	whole := c.profiles[len(c.profiles)-1].size
	id := int(whole/p.size - 1 + starts[free]/p.size)
	if n.makeCapNode(capMinor(c.minor, id)) != nil {
		return refuse(C.REFUSED_RESOURCES)
	}
	gi := &c.shared.instances[id]
	gi.profile, gi.start = C.uint32_t(profileIndex), C.uint32_t(starts[free])
	store32(&gi.live, 1)
	return answer{words: words{uint64(id)}}
}

func (n *Node) makeCapNode(minor int) error {
	return n.makeNode(fmt.Sprint("nvidia-caps/nvidia-cap", minor), capMajor, minor)
}

func (c *card) destroyInstance(id uint64) answer {
	gi := c.liveInstance(id)
	if gi == nil {
		return refuse(C.REFUSED_ARGUMENT)
	}
	for i := range gi.parts {
		if gi.parts[i].live != 0 {
			return refuse(C.REFUSED_IN_USE)
		}
	}
	store32(&gi.live, 0)
	return answer{}
}

// createPart makes a compute instance at the first free one of starts, which has a bit for each.
func (n *Node) createPart(c *card, instance uint64, kind, size, starts uint32) answer {
	gi := c.liveInstance(instance)
	if gi == nil {
		return refuse(C.REFUSED_ARGUMENT)
	}
	var taken uint32
	id := 0
	for i := len(gi.parts) - 1; i >= 0; i-- {
		if part := &gi.parts[i]; part.live != 0 {
			taken |= span(uint32(part.start), uint32(part.slices))
		} else {
			id = i
		}
	}
	for ; starts != 0; starts &= starts - 1 {
		start := uint32(bits.TrailingZeros32(starts))
		if span(start, size)&taken != 0 || n.makeCapNode(capMinor(c.minor, int(instance))+1+id) != nil {
			continue
		}
		part := &gi.parts[id]
		part.kind, part.slices, part.start = C.uint32_t(kind), C.uint32_t(size), C.uint32_t(start)
		// As on a real card, the same partition made again has the same UUID.
		setText(&part.uuid, uuid("MIG", c.uuid, instance, gi.profile, id))
		store32(&part.live, 1)
		return answer{words: words{uint64(id)}}
	}
	return refuse(C.REFUSED_RESOURCES)
}

func (c *card) destroyPart(instance, part uint64) answer {
	if instance >= C.MAX_INSTANCES || !c.offers(int(instance), int(part)) {
		return refuse(C.REFUSED_ARGUMENT)
	}
	for a := range c.eachAccount {
		if a.instance == int(instance) && a.part == int(part) {
			return refuse(C.REFUSED_IN_USE)
		}
	}
	store32(&c.shared.instances[instance].parts[part].live, 0)
	return answer{}
}

// Reset does to an idle card what a reset or a reboot does: its instances go, an A100 or A30 takes
// its pending MIG mode, and an H100 leaves MIG mode.
func (n *Node) Reset(cardIndex int) error {
	return n.onCard(cardIndex, func(c *card) error {
		for a := range c.eachAccount {
			if !a.process.dead {
				return fmt.Errorf("card %d is in use by process %d", cardIndex, a.process.pid)
			}
		}
		for a := range c.eachAccount {
			n.returnMemory(a.process)
		}
		clear(bytesOf(&c.shared.instances))
		on := c.shared.mig_pending != 0 && !c.switchesLive
		storeBool(&c.shared.mig_mode, on)
		storeBool(&c.shared.mig_pending, on)
		return nil
	})
}

// Partition makes an instance of a profile such as "1g.5gb", with one compute instance that fills
// it, as an operator would. It returns the partition's UUID.
func (n *Node) Partition(cardIndex int, profileName string, start int) (uuid string, err error) {
	err = n.onCard(cardIndex, func(c *card) error {
		index := slices.IndexFunc(c.profiles, func(p profile) bool { return p.name == profileName })
		made := n.createInstance(c, uint64(index), start)
		id := made.words[0]
		if made.refusal == C.GRANTED {
			size := c.profiles[index].slices
			made = n.createPart(c, id, min(size-1, 4), size, 1) // kinds 0 to 4: 1, 2, 3, 4 and 7 slices
		}
		if made.refusal != C.GRANTED {
			return fmt.Errorf("card %d cannot hold a %q at slice %d: NVML error %d",
				cardIndex, profileName, start, made.refusal)
		}
		uuid = C.GoString(&c.shared.instances[id].parts[0].uuid[0])
		return nil
	})
	return uuid, err
}
