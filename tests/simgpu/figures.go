package simgpu

// #include "state.h"
import "C"

import "maps"

// Card is the simulator's own record of a card at one moment. Sizes are in bytes.
type Card struct {
	// Index is NVML's, Minor is the N of /dev/nvidiaN, and Ordinal is CUDA's when all are visible.
	Index, Minor, Ordinal int
	Name, UUID            string
	// Reserved is the driver's own. Used leaves out that and managed memory.
	Total, Reserved, Used uint64
	Processes             []Process
	// Work is by pid, and keeps the processes that have ended.
	Work            map[int]Work
	MIG, MIGPending bool
	Instances       []Instance
	// MIGCalls is how many calls MIGStuck or MIGTime is holding now.
	MIGCalls int
	// Listings counts the calls that have listed its processes.
	Listings uint64
	// Protected is the sum of the cgroups' soft limits, which the driver keeps from all others.
	Protected uint64
}

// Process is what one process holds on one card.
type Process struct {
	// PID is in the simulator's pid namespace.
	PID int
	// Memory is NVML's figure, which leaves out Managed.
	Memory, Managed uint64
	Contexts        int
	// Instance is the id of its GPU instance, or -1.
	Instance int
	// Dead is set while the memory of a process that has ended is yet to return.
	Dead bool
}

// Process returns what a pid holds on the card, which may be nothing.
func (c Card) Process(pid int) Process {
	found := Process{PID: pid, Instance: noInstance}
	for _, p := range c.Processes {
		if p.PID == pid {
			if found = p; !p.Dead {
				break
			}
		}
	}
	return found
}

// Cards returns the cards in NVML's order, with every death so far taken in.
func (n *Node) Cards() (cards []Card) {
	n.locked(func() {
		n.settle()
		for _, c := range n.cards {
			cards = append(cards, n.figures(c))
		}
	})
	return cards
}

func (n *Node) figures(c *card) Card {
	figures := Card{
		Index: c.index, Minor: c.minor, Ordinal: int(c.shared.rank), Name: c.name, UUID: c.uuid,
		Total: c.total * MiB, Reserved: c.reserved * MiB, Work: maps.Clone(c.finished),
		MIG: c.inMIGMode(), MIGPending: c.shared.mig_pending != 0, Instances: c.instances(),
		MIGCalls: c.migCalls, Listings: load64(&c.shared.listings),
	}
	for _, l := range c.limits {
		figures.Protected += l.soft
	}
	for a, work := range n.advance(c) {
		figures.Work[a.process.pid] = figures.Work[a.process.pid].plus(work)
	}
	for a := range c.eachAccount {
		p := Process{
			PID: a.process.pid, Memory: a.held(), Managed: load64(&a.shared.managed),
			Contexts: int(load32(&a.shared.contexts)), Instance: a.instance, Dead: a.process.dead,
		}
		figures.Used += p.Memory
		figures.Processes = append(figures.Processes, p)
	}
	return figures
}
