package pages

import (
	"encoding/binary"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Offsets and flags of cuda-intercept/pace_page.h.
const (
	limitsPaced = 32

	gpuGateClosed = 120
	gpuGateBeat   = 124

	accountPulseBusy   = 112
	accountPulseState  = 120
	accountPulseStarts = 122
	accountPulseBeat   = 124

	pulseRunning = 1
	pulseWaiting = 2
	pulseStuck   = 4
)

// SetPaced says whether the library is to time the tenant's launches and heed its gate.
func (p *Pages) SetPaced(gpu int, paced bool) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	switch {
	case p.limits == nil:
	case paced:
		p.halfWord(limitsPaced).Or(1 << gpu)
	default:
		p.halfWord(limitsPaced).And(^(uint32(1) << gpu))
	}
}

// SetGate opens or closes the gate. It stays closed only while it is set again and again.
func (p *Pages) SetGate(gpu int, closed bool) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.limits == nil {
		return
	}
	entry := limitsGPUs + gpu*gpuSize
	p.halfWord(entry + gpuGateBeat).Add(1)
	gate := p.halfWord(entry + gpuGateClosed)
	if closed {
		gate.Store(1)
	} else if gate.Swap(0) != 0 {
		const futexWake = 1
		// Should this fail, the waiters' timeouts wake them.
		_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(gate)), futexWake, math.MaxInt32)
	}
}

// halfWord needs p.mu held, an open page, and an offset that is a multiple of 4.
func (p *Pages) halfWord(offset int) *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&p.limits[offset]))
}

// Pulse is what one process says of its work on one card. A tenant can write anything here.
type Pulse struct {
	// Busy and Starts only rise, and may wrap.
	Busy                    time.Duration
	Beat                    uint32
	Starts                  uint16
	Running, Waiting, Stuck bool
}

// Pulses appends to dst the pulse of each slot that has ever been used, in slot
// order, and says how many bytes it had to read for them.
func (r *Reader) Pulses(dst []Pulse, p *Pages, gpu int) (pulses []Pulse, read int) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.usage == nil {
		return dst, 0
	}
	size := slotSize(p.gpus)
	slots := r.slots(p)
	for data := slots; len(data) >= size; data = data[size:] {
		account := data[slotAccounts+gpu*accountSize:]
		state := binary.NativeEndian.Uint16(account[accountPulseState:])
		dst = append(dst, Pulse{
			Busy:    time.Duration(binary.NativeEndian.Uint64(account[accountPulseBusy:])),
			Beat:    binary.NativeEndian.Uint32(account[accountPulseBeat:]),
			Starts:  binary.NativeEndian.Uint16(account[accountPulseStarts:]),
			Running: state&pulseRunning != 0,
			Waiting: state&pulseWaiting != 0,
			Stuck:   state&pulseStuck != 0,
		})
	}
	return dst, len(slots)
}
