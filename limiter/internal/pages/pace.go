package pages

import (
	"encoding/binary"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Offsets and flags of cuda-intercept/page.h.
const (
	limitsThrottled = 32

	gpuNotify     = 112
	gpuShortQueue = 116
	gpuGateClosed = 120
	gpuGateBeat   = 124

	accountProgressBusy   = 112
	accountProgressState  = 120
	accountProgressStarts = 122
	accountProgressBeat   = 124

	progressRunning = 1
	progressWaiting = 2
	progressStuck   = 4
)

// SetThrottled says whether the library is to time the tenant's launches and obey its gate.
func (p *Pages) SetThrottled(gpu int, throttled bool) {
	p.ifMapped(func() {
		if throttled {
			p.halfWord(limitsThrottled).Or(1 << gpu)
		} else {
			p.halfWord(limitsThrottled).And(^(uint32(1) << gpu))
		}
	})
}

// SetNotify says whether the library is to tell a Notifier each time that the tenant starts work.
func (p *Pages) SetNotify(gpu int, notify bool) {
	p.setFlag(gpu, gpuNotify, notify)
}

// SetShortQueue says whether the library is to keep only about one kernel queued.
func (p *Pages) SetShortQueue(gpu int, short bool) {
	p.setFlag(gpu, gpuShortQueue, short)
}

func (p *Pages) setFlag(gpu, field int, set bool) {
	var value uint32
	if set {
		value = 1
	}
	p.ifMapped(func() { p.halfWord(limitsGPUs + gpu*gpuSize + field).Store(value) })
}

// SetGate opens or closes the gate. It stays closed only while it is set again and again.
func (p *Pages) SetGate(gpu int, closed bool) {
	p.ifMapped(func() {
		entry := limitsGPUs + gpu*gpuSize
		p.halfWord(entry + gpuGateBeat).Add(1)
		gate := p.halfWord(entry + gpuGateClosed)
		if closed {
			gate.Store(1)
		} else if gate.Swap(0) != 0 {
			wakeAll(gate)
		}
	})
}

func wakeAll(futex *atomic.Uint32) {
	const futexWake = 1
	_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(futex)), futexWake, math.MaxInt32) // it fails only for a bad address
}

// halfWord is for use in ifMapped, with an offset that is a multiple of 4.
func (p *Pages) halfWord(offset int) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&p.limits[offset]))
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
	size := slotSize(p.gpus)
	slots := r.slots(p)
	for data := slots; len(data) >= size; data = data[size:] {
		account := data[slotAccounts+gpu*accountSize:]
		state := binary.NativeEndian.Uint16(account[accountProgressState:])
		dst = append(dst, Progress{
			Busy:    time.Duration(binary.NativeEndian.Uint64(account[accountProgressBusy:])),
			Beat:    binary.NativeEndian.Uint32(account[accountProgressBeat:]),
			Starts:  binary.NativeEndian.Uint16(account[accountProgressStarts:]),
			Running: state&progressRunning != 0,
			Waiting: state&progressWaiting != 0,
			Stuck:   state&progressStuck != 0,
		})
	}
	return dst, len(slots)
}
