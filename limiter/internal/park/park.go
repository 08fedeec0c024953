// Package park moves tenants to host memory and back. Who moves, and when, is for package schedule to say.
//
// Each process checkpoints itself, on an order in its limits page. These always hold:
//
//  1. A parked share books host memory instead of card memory, and one that is moving books both.
//  2. No process leaves before all of the tenant's are locked. If any refuses a step, all go back.
//  3. Room is given up only once the order is Stay, NVML shows the memory gone, and the ledger says so.
//  4. The order is Run only once the room is booked, in the ledger too, and is free on the card.
//
// The ledger has the state and the page has the order, so the daemon may die at any step. The next
// one undoes a park that was not finished, and finishes a wake.
package park

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// tick is how often the tenants' pages are read. A parked tenant's call ends the pause.
const tick = time.Second / 4

// Options join a Parker to its node.
type Options struct {
	Store *store.Store
	Cards cards.Cards
	Line  *schedule.Scheduler
	// Driver is its version, and HostMemory is the config's.
	Driver     string
	HostMemory share.Bytes
	Report     func(client.Event)
}

// Parker parks and wakes the tenants of one node.
type Parker struct {
	Options
	ctx      context.Context // ends when the node closes
	notifier *pages.Notifier

	// booking keeps two tenants from counting on the same host memory. It is taken inside a store.Edit.
	booking sync.Mutex
	// mu is taken last, and is held over memory alone.
	mu    sync.Mutex
	notes map[share.ID]*note // guarded by mu
}

// note is what is known of a tenant with park-after, beyond its record. Parker.mu guards it.
type note struct {
	activity uint32
	active   time.Time // when activity last changed
	// move is set while a goroutine parks or wakes the tenant.
	move *move
	// After a park has failed, none is tried until retry.
	failure error
	retry   time.Time
	backoff time.Duration
}

type move struct {
	parks bool // or else it wakes
	done  chan struct{}
	err   error // set before done is closed
}

// New gives a Parker that acts until ctx ends.
func New(ctx context.Context, options Options) *Parker {
	return &Parker{Options: options, ctx: ctx, notifier: pages.NewNotifier(), notes: map[share.ID]*note{}}
}

// Notify must follow each change to the tenants.
func (p *Parker) Notify() {
	p.notifier.Interrupt()
}

// noteOf needs p.mu.
func (p *Parker) noteOf(id share.ID) *note {
	if p.notes[id] == nil {
		p.notes[id] = &note{active: time.Now()}
	}
	return p.notes[id]
}

// start runs step for a tenant, unless one is under way, and gives whichever is.
func (p *Parker) start(id share.ID, parks bool, step func() error) *move {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := p.noteOf(id)
	if n.move == nil {
		m := &move{parks: parks, done: make(chan struct{})}
		n.move = m
		go func() {
			m.err = step()
			p.mu.Lock()
			n.move = nil
			p.mu.Unlock()
			close(m.done)
			p.Notify()
			p.Line.Notify()
		}()
	}
	return n.move
}

// Recover has the tenants that called while no daemon ran join the line, before any request can.
func (p *Parker) Recover() {
	for _, t := range p.Store.Tenants().All() {
		if t.Live() && t.Checkpoint.State != "" {
			p.observe(t)
		}
	}
}

// Run follows the tenants that have park-after. With none, it sleeps.
func (p *Parker) Run() {
	context.AfterFunc(p.ctx, p.Notify)
	watches := map[share.ID]pages.Watch{}
	for p.ctx.Err() == nil {
		began, pause, tenants := time.Now(), time.Hour, p.Store.Tenants()
		p.forget(tenants, watches)
		for _, t := range tenants.All() {
			if t.Share.ParkAfterSeconds == 0 || !t.Live() {
				continue
			}
			if _, watched := watches[t.Share.ID]; !watched && t.OffCards() {
				watches[t.Share.ID], _ = p.notifier.Watch(t.Pages) // or else the tick finds its call
			}
			p.observe(t)
			pause = tick
		}
		// A tenant can touch its page without end.
		time.Sleep(min(time.Since(began), tick/50))
		p.notifier.Sleep(pause)
	}
}

func (p *Parker) forget(tenants *tenant.Set, watches map[share.ID]pages.Watch) {
	for id, watch := range watches {
		if t := tenants.Get(id); t == nil || !t.OffCards() {
			p.notifier.Forget(watch)
			delete(watches, id)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, n := range p.notes {
		if tenants.Get(id) == nil && n.move == nil {
			delete(p.notes, id)
		}
	}
}

// read gives a tenant's reports, and how long it has been idle.
func (p *Parker) read(t *tenant.Tenant) ([]pages.Report, time.Duration) {
	reports, activity := t.Pages.Parking()
	p.mu.Lock()
	defer p.mu.Unlock()
	n := p.noteOf(t.Share.ID)
	if activity != n.activity || slices.ContainsFunc(reports, waits) {
		n.activity, n.active = activity, time.Now()
	}
	return reports, time.Since(n.active)
}

func waits(r pages.Report) bool { return r.Waiting }

func hasEnded(image ledger.Image) bool { return image.Process.Gone() }

// observe takes up what a tenant has done, or what the last daemon left half done.
func (p *Parker) observe(t *tenant.Tenant) {
	id := t.Share.ID
	switch reports, _ := p.read(t); {
	case t.State == client.StateParking || t.State == client.StateWaking:
		p.startWake(id)
	case t.State != client.StateParked:
	default:
		if slices.ContainsFunc(t.Checkpoint.Images, hasEnded) {
			_ = p.change(id, client.StateParked, func(e *store.Edit, next *tenant.Tenant) error { // the next round tries again
				next.Checkpoint.Images = slices.DeleteFunc(slices.Clone(next.Checkpoint.Images), hasEnded)
				return e.Save(next)
			})
		}
		if !t.WantsToWake.IsZero() || slices.ContainsFunc(reports, waits) && p.call(id) == nil {
			p.startWake(id)
		}
	}
}

// call notes that a parked tenant is to wake.
func (p *Parker) call(id share.ID) error {
	return p.change(id, client.StateParked, func(e *store.Edit, next *tenant.Tenant) error {
		next.WantsToWake = cmp.Or(next.WantsToWake, time.Now())
		return e.Move(next)
	})
}

// change calls save with a copy of a tenant, if that is still in the state from.
func (p *Parker) change(id share.ID, from client.State, save func(e *store.Edit, next *tenant.Tenant) error) error {
	e, err := p.Store.Edit(p.ctx, id)
	if err != nil {
		return err
	}
	defer e.Close()
	if e.State != from {
		return admit.Refuse(client.CodeInvalid, "it is %s", e.State)
	}
	return save(e, e.In(from))
}

// HostMemoryUsed gives what tenants have booked there.
func HostMemoryUsed(tenants *tenant.Set) (sum share.Bytes) {
	for _, t := range tenants.All() {
		if t.Live() {
			sum += t.Checkpoint.Size("")
		}
	}
	return sum
}

// Status gives nil for a tenant without park-after.
func (p *Parker) Status(t *tenant.Tenant) *client.ParkingStatus {
	if t.Share.ParkAfterSeconds == 0 {
		return nil
	}
	status := &client.ParkingStatus{ParkingTotals: t.ParkingTotals(cmp.Or(t.Ended, time.Now()))}
	if !t.Live() {
		return status
	}
	_, idle := p.read(t)
	status.IdleSeconds, status.HostMemory, status.WaitingSince = idle.Seconds(), t.Checkpoint.Size(""), t.WantsToWake
	if w := p.Line.Find(func(w *schedule.Waiter) bool { return w.ID == t.Share.ID && w.Class == schedule.Wake }); w != nil {
		status.Reason = p.Line.Last(w).Reason
	}
	if t.State == client.StateRunning {
		_, err := p.examine(t)
		if err = cmp.Or(err, p.recentFailure(t.Share.ID)); err != nil {
			status.Obstacle = err.Error()
		}
	}
	return status
}

func (p *Parker) recentFailure(id share.ID) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := p.noteOf(id); time.Now().Before(n.retry) {
		return n.failure
	}
	return nil
}

// Evict parks a tenant that may be busy, and reports whether that is under way. It does not block.
func (p *Parker) Evict(id share.ID, why string) bool {
	if p.recentFailure(id) != nil {
		return false
	}
	p.start(id, true, func() error { return p.park(id, why, true) })
	return true
}

// Park is Evict for a user, whatever has failed before. It returns when that is done or ctx ends.
func (p *Parker) Park(ctx context.Context, id share.ID, why string) error {
	for {
		t := p.Store.Tenants().Get(id)
		if t != nil && t.State == client.StateParked {
			return nil
		}
		ours := false
		m := p.start(id, true, func() error { ours = true; return p.park(id, why, true) })
		select {
		case <-ctx.Done():
			return nil
		case <-m.done:
			if ours {
				return m.err
			}
		}
	}
}

// Resume has a tenant woken, and returns when it runs, has ended, or ctx ends.
func (p *Parker) Resume(ctx context.Context, id share.ID) {
	for ctx.Err() == nil {
		t, unchanged, stop := p.Store.Watch(ctx, id)
		if t == nil || !t.Live() || t.State == client.StateRunning {
			stop()
			return
		}
		if t.State == client.StateParked && t.WantsToWake.IsZero() {
			_ = p.call(id) // as in observe
		}
		<-unchanged.Done()
		stop()
	}
}
