package pages

const stepMask = 3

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
	NoThread
)

// Order gives the last that was given, by any daemon.
func (p *Pages) Order() (order Order) {
	p.ifMapped(func(page *limitsPage) { order = Order(page.order.Load()) })
	return order
}

// Give orders a step. One goroutine at a time may call it.
func (p *Pages) Give(step Step) (order Order) {
	p.ifMapped(func(page *limitsPage) {
		order = Order((page.order.Load() | stepMask) + 1 + uint32(step))
		page.order.Store(uint32(order))
		wakeAll(&page.order)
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
	new(Reader).each(p, func(slot int, s *usageSlot, _ []usageAccount) {
		if activity += s.activity; s.pid != 0 && p.Alive(slot) {
			reports = append(reports, Report{ProcessState(s.state), Obstacle(s.obstacle), Order(s.refused), s.error, s.waiting != 0})
		}
	})
	return reports, activity
}
