package simgpu

// #include "timeline.h"
import "C"

import (
	"math/rand/v2"
	"slices"
	"time"
)

// Work is what a card has done for a process.
type Work struct {
	// GPUTime leaves out context switches, and counts the finished part of a running kernel.
	GPUTime time.Duration
	// Kernels counts those that have finished.
	Kernels uint64
}

func (w Work) plus(other Work) Work {
	return Work{w.GPUTime + other.GPUTime, w.Kernels + other.Kernels}
}

func workOf(m C.struct_member) Work { return Work{time.Duration(m.busy_ns), uint64(m.kernels)} }

// engine names the timeline of the account's card or partition.
func (a *account) engine() C.uint32_t {
	return C.uint32_t(a.card.index*C.MAX_INSTANCES + max(a.instance, 0))
}

func (n *Node) openLane(a *account) answer {
	lane := slices.Index(n.lanes[:], nil)
	if lane < 0 || !C.timeline_join(n.state, a.engine(), C.uint32_t(lane)) {
		return refuse(C.REFUSED_RESOURCES)
	}
	n.lanes[lane], a.lanes = a, append(a.lanes, uint32(lane))
	return answer{words: words{uint64(lane), uint64(a.engine())}}
}

func (n *Node) closeLane(a *account, lane uint32) {
	at := slices.Index(a.lanes, lane)
	if at < 0 {
		return
	}
	work := workOf(C.timeline_leave(n.state, a.engine(), C.uint32_t(lane)))
	a.closedLanes = a.closedLanes.plus(work)
	a.card.finished[a.process.pid] = a.card.finished[a.process.pid].plus(work)
	n.lanes[lane], a.lanes = nil, slices.Delete(a.lanes, at, at+1)
}

// advance brings the card's timelines up to now, and returns the work of the contexts that exist.
func (n *Node) advance(c *card) map[*account]Work {
	work := map[*account]Work{}
	for a := range c.eachAccount {
		if _, done := work[a]; done || len(a.lanes) == 0 {
			continue
		}
		snapshot := C.timeline_advance(n.state, a.engine(), C.MAX_LANES+a.engine())
		for _, member := range snapshot.members[:snapshot.count] {
			owner := n.lanes[member.lane]
			work[owner] = work[owner].plus(workOf(member))
		}
	}
	return work
}

// sampleUtilization feeds NVML's figures, which are a window late, whole percentages, a few points
// off, and now and then joined by a garbage entry.
func (n *Node) sampleUtilization() {
	noise := rand.New(rand.NewPCG(1, 2))
	for last := time.Now(); ; {
		var period time.Duration
		n.locked(func() { period = max(n.knobs.SamplePeriod, time.Millisecond) })
		select {
		case <-n.done:
			return
		case <-time.After(period):
		}
		n.locked(func() {
			now := time.Now()
			for _, c := range n.cards {
				n.sample(c, now.Sub(last), noise)
				store64(&c.shared.sampled_us, uint64(last.UnixMicro()))
			}
			last = now
		})
	}
}

func (n *Node) sample(c *card, window time.Duration, noise *rand.Rand) {
	percent := func(busy time.Duration) uint32 {
		if busy == 0 {
			return 0
		}
		return uint32(min(max(int(100*busy/window)+noise.IntN(11)-5, 1), 100))
	}
	work := n.advance(c)
	var total time.Duration
	for a := range c.eachAccount {
		busy := work[a].plus(a.closedLanes).GPUTime
		store32(&a.shared.utilization, a.nextSample)
		a.nextSample = percent(busy - a.sampledBusy)
		total += busy - a.sampledBusy
		a.sampledBusy = busy
	}
	store32(&c.shared.utilization, c.nextSample)
	storeBool(&c.shared.garbage, c.nextSample > 0 && noise.IntN(8) == 0)
	c.nextSample = percent(total)
}
