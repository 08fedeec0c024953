package pages

import "encoding/binary"

// Offsets of cuda-intercept/page.h.
const (
	limitsOrder = 36

	slotState    = 16
	slotObstacle = 20
	slotRefused  = 24
	slotError    = 28
	slotActivity = 32
	slotWaiting  = 36

	stepMask = 3
)

// Step is what a tenant's processes are to do about parking.
type Step uint32

// The steps, as page.h describes them.
const (
	Run Step = iota
	Lock
	Leave
	Stay
)

// Order is a Step with a serial number.
type Order uint32

// Step drops the serial number.
func (o Order) Step() Step {
	return Step(o & stepMask)
}

// ProcessState is how far one process has got.
type ProcessState uint32

// The states, as page.h describes them.
const (
	Running ProcessState = iota
	Locked
	Parked
	Restoring
	Broken
)

// Obstacle is what a process uses that the driver cannot move. 0 is none.
type Obstacle uint32

// The obstacles, as page.h describes them.
const (
	Managed Obstacle = iota + 1
	Shared
	Graphics
	Checkpoints
	Refused
	UnseenCalls
)

// Order gives the last that was given, by any daemon.
func (p *Pages) Order() (order Order) {
	p.ifMapped(func() { order = Order(p.halfWord(limitsOrder).Load()) })
	return order
}

// Give orders a step. One goroutine at a time may call it.
func (p *Pages) Give(step Step) (order Order) {
	p.ifMapped(func() {
		word := p.halfWord(limitsOrder)
		order = Order((word.Load() | stepMask) + 1 + uint32(step))
		word.Store(uint32(order))
		wakeAll(word)
	})
	return order
}

// Report is what one process says of parking. A tenant can write anything here.
type Report struct {
	State    ProcessState
	Obstacle Obstacle
	Refused  Order
	// Error is CUDA's code for a refusal, or for Broken.
	Error   uint32
	Waiting bool
}

// Parking gives the reports of the live processes, and a figure that changes when any process has used CUDA.
func (p *Pages) Parking() (reports []Report, activity uint32) {
	slots, size := new(Reader).slots(p), slotSize(p.gpus)
	for slot := range len(slots) / size {
		word := func(field int) uint32 { return binary.NativeEndian.Uint32(slots[slot*size+field:]) }
		if activity += word(slotActivity); word(slotPID) != 0 && p.Alive(slot) {
			reports = append(reports, Report{
				State: ProcessState(word(slotState)), Obstacle: Obstacle(word(slotObstacle)),
				Refused: Order(word(slotRefused)), Error: word(slotError), Waiting: word(slotWaiting) != 0,
			})
		}
	}
	return reports, activity
}
