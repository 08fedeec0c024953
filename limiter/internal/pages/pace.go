package pages

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The flags of page.h's progress.state.
const progressRunning, progressWaiting, progressStuck, progressLight = 1, 2, 4, 8

// SetThrottled says whether the library is to time the tenant's launches and obey its gate,
// and whether it is to keep only about one kernel queued.
func (p *Pages) SetThrottled(gpu int, throttled, shortQueue bool) {
	p.ifMapped(func(page *limitsPage) {
		page.gpus[gpu].shortQueue.Store(flag(shortQueue))
		if throttled {
			page.throttled.Or(1 << gpu)
		} else {
			page.throttled.And(^(uint32(1) << gpu))
		}
	})
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

// Gate is what a throttled tenant may launch on one card.
type Gate struct {
	// Closed holds only while it is set again and again. Passes is how many launches each process may make all the same.
	Closed bool
	Passes uint32
	// QueueTime is the most work that a stream should queue. 0 leaves that to the library.
	QueueTime time.Duration
	// Notify has the library tell a Notifier each time that the tenant starts work.
	Notify bool
}

// SetGate wakes the launches that the change lets through.
func (p *Pages) SetGate(gpu int, gate Gate) {
	p.onGPU(gpu, func(g *limitsGPU) {
		g.gateBeat.Add(1)
		g.notify.Store(flag(gate.Notify))
		g.queueTime.Store(uint32(gate.QueueTime.Microseconds()))
		morePasses := g.passes.Swap(gate.Passes) < gate.Passes
		if g.gateClosed.Swap(flag(gate.Closed)) != 0 && !gate.Closed || morePasses {
			wakeAll(&g.gateClosed)
		}
	})
}

func wakeAll(futex *atomic.Uint32) {
	const futexWake = 1
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(futex)), futexWake, math.MaxInt32) // it fails only for a bad address
}

// Progress is what one process says of its work on one card. A tenant can write anything here.
type Progress struct {
	// The counts only rise, and may wrap. Busy has other contexts' turns in it, but for the part that is LightBusy.
	Busy, LightBusy time.Duration
	Beat, Waits     uint32
	// Light means that its latest work fits in the turns that the card gives it.
	Running, Waiting, Stuck, Light bool
}

// Progress gives, for each of the share's GPUs, the report of each slot that has ever been
// used, in slot order. It also says how many bytes it had to read for them.
func (r *Reader) Progress(p *Pages) (reports [][]Progress, read int) {
	reports = make([][]Progress, p.gpus)
	read = r.each(p, func(_ int, _ *usageSlot, accounts []usageAccount) {
		for gpu, a := range accounts {
			is := func(state uint16) bool { return a.progressState&state != 0 }
			reports[gpu] = append(reports[gpu], Progress{
				Busy: time.Duration(a.progressBusy), LightBusy: time.Duration(a.lightBusy), Beat: a.progressBeat, Waits: uint32(a.waits),
				Running: is(progressRunning), Waiting: is(progressWaiting), Stuck: is(progressStuck), Light: is(progressLight),
			})
		}
	})
	return reports, read
}
