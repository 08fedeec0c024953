package pages

import (
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The flags of page.h's progress.state.
const progressRunning, progressWaiting, progressStuck = 1, 2, 4

// SetThrottled says whether the library is to time the tenant's launches and obey its gate.
func (p *Pages) SetThrottled(gpu int, throttled bool) {
	p.ifMapped(func(page *limitsPage) {
		if throttled {
			page.throttled.Or(1 << gpu)
		} else {
			page.throttled.And(^(uint32(1) << gpu))
		}
	})
}

// SetNotify says whether the library is to tell a Notifier each time that the tenant starts work.
func (p *Pages) SetNotify(gpu int, notify bool) {
	p.onGPU(gpu, func(g *limitsGPU) { g.notify.Store(flag(notify)) })
}

// SetShortQueue says whether the library is to keep only about one kernel queued.
func (p *Pages) SetShortQueue(gpu int, short bool) {
	p.onGPU(gpu, func(g *limitsGPU) { g.shortQueue.Store(flag(short)) })
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

// SetGate opens or closes the gate. It stays closed only while it is set again and again.
func (p *Pages) SetGate(gpu int, closed bool) {
	p.onGPU(gpu, func(g *limitsGPU) {
		g.gateBeat.Add(1)
		if g.gateClosed.Swap(flag(closed)) != 0 && !closed {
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
	// Busy and Starts only rise, and may wrap.
	Busy                    time.Duration
	Beat                    uint32
	Starts                  uint16
	Running, Waiting, Stuck bool
}

// Progress appends to dst the report of each slot that has ever been used, in slot
// order, and says how many bytes it had to read for them.
func (r *Reader) Progress(dst []Progress, p *Pages, gpu int) (reports []Progress, read int) {
	read = r.each(p, gpu, func(_ int, _ *usageSlot, a *usageAccount) {
		dst = append(dst, Progress{
			Busy: time.Duration(a.progressBusy), Beat: a.progressBeat, Starts: a.progressStarts,
			Running: a.progressState&progressRunning != 0, Waiting: a.progressState&progressWaiting != 0, Stuck: a.progressState&progressStuck != 0,
		})
	})
	return dst, read
}
