package schedule

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const gi = share.GiB

// world is a node on a virtual clock. The scheduler, the store, a card's room, placement and the rules of
// lending are the product's. The cards, the programs and the steps of a checkpoint are models.
//
// One goroutine makes every move, and lets all others come to rest after each. So a seed replays exactly.
type world struct {
	t      *testing.T
	random *rand.Rand
	trace  uint64 // a hash of all that has happened
	agenda []event
	// steps tells the race detector that a plan at a tick comes after the last step.
	steps atomic.Int64

	cards      []*card
	policy     admit.Policy
	hostMemory share.Bytes
	records    map[share.ID]ledger.Record
	diskFull   bool

	line  *Scheduler
	store *store.Store
	stop  func()

	programs []*program // that have not ended, oldest first
	made     int
	onEnd    func()
	tally
}

// tally is what has happened.
type tally struct {
	counts    map[string]int
	work      time.Duration // of the programs that finished
	wakeWaits []time.Duration
}

type event struct {
	at time.Time
	do func()
}

type card struct {
	*cards.Card
	outsider         share.Bytes
	broken, cordoned bool
}

// program holds base, and peak for a while after each gap. It never tries an allocation twice.
type program struct {
	ledger.Queued
	base, peak     share.Bytes
	gap, top       time.Duration
	cycles         int
	idlesInGaps    bool
	done           time.Duration
	held, need     share.Bytes // on each of its cards
	idleSince      time.Time
	leaving, ended bool
	called         time.Time
	then           func() // once it holds what it needs
	waiter         *Waiter
	answer         *Decision
	hangUp         func() // set while it has a call open
}

func newWorld(t *testing.T, seed uint64, sizes ...share.Bytes) *world {
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), records: map[share.ID]ledger.Record{}, onEnd: func() {}, tally: tally{counts: map[string]int{}}}
	for i, size := range sizes {
		watcher := &watchdog.Watcher{Card: &gpu.Card{Index: i, UUID: fmt.Sprint("GPU-a", i), Name: fmt.Sprint("T", size/gi)}, Usable: size}
		w.cards = append(w.cards, &card{Card: &cards.Card{Watcher: watcher, Total: size}})
	}
	w.startDaemon()
	t.Cleanup(func() { w.stop() })
	return w
}

// startDaemon forgets all but the ledger. Whoever waited asks again.
func (w *world) startDaemon() {
	ctx, cancel := context.WithCancel(context.Background())
	w.line, w.store = New(), store.New(w)
	w.line.tick, w.line.quickTick = 10*time.Minute, 7*time.Second
	var live []*tenant.Tenant
	for _, p := range w.programs {
		if r, ok := w.records[p.ID]; ok {
			t := &tenant.Tenant{Record: r, State: client.StateRunning}
			if r.Checkpoint.State != "" {
				t.State = r.Checkpoint.State
			} else if p.ended {
				t.State = client.StateDraining
			}
			live = append(live, t)
		}
	}
	w.store.Load(w.replan, live...)
	w.stop = func() {
		cancel()
		for _, p := range w.programs {
			w.closeCall(p)
		}
	}
	go w.line.Run(ctx, Node{State: w.State, Sample: func(context.Context) {}, Park: w.Park, DropIfAbandoned: func(*Waiter) {}})
	synctest.Wait()
	waiting := w.waiting()
	slices.SortStableFunc(waiting, func(a, b *program) int { return int(a.waiter.Class - b.waiter.Class) })
	for _, p := range waiting {
		class := p.waiter.Class
		if p.waiter = nil; class == Wake {
			w.wait(p, NewWake(&w.tenant(p).Share, w.tenant(p).Checkpoint, p.called))
		} else if class != Growth {
			w.ask(p)
		}
	}
}

func (w *world) replan() {
	w.line.Notify()
	synctest.Wait()
}

func (w *world) note(what string, p *program) {
	w.counts[what]++
	hash := fnv.New64()
	fmt.Fprint(hash, w.trace, what, p.ID, time.Now().UnixNano())
	w.trace = hash.Sum64()
}

func (w *world) after(d time.Duration, do func()) {
	at := time.Now().Add(d + time.Duration(w.random.IntN(1e6)))
	i, _ := slices.BinarySearchFunc(w.agenda, at, func(e event, at time.Time) int { return e.at.Compare(at) })
	w.agenda = slices.Insert(w.agenda, i, event{at, do})
}

// run plays the agenda for a time, and checks the rules after each step.
func (w *world) run(d time.Duration) {
	for end := time.Now().Add(d); len(w.agenda) > 0 && w.agenda[0].at.Before(end); {
		next := w.agenda[0]
		w.agenda = w.agenda[1:]
		w.steps.Add(1)
		time.Sleep(time.Until(next.at))
		synctest.Wait()
		w.settle()
		next.do()
		w.lend()
		w.replan()
		w.settle()
		w.checkNobodyWaitsInVain()
	}
}

// settle has the callers act on their answers.
func (w *world) settle() {
	for {
		i := slices.IndexFunc(w.programs, func(p *program) bool { return p.answer != nil })
		if i < 0 {
			return
		}
		p := w.programs[i]
		d := *p.answer
		w.closeCall(p)
		w.heard(p, d)
		w.lend()
		w.replan()
	}
}

func (w *world) Put(r ledger.Record) error {
	if w.diskFull {
		return errors.New("the disk is full")
	}
	w.records[r.Share.ID] = r
	return nil
}

func (w *world) Remove(id share.ID) error {
	delete(w.records, id)
	return nil
}

func (w *world) tenant(p *program) *tenant.Tenant {
	return w.store.Tenants().Get(p.ID)
}

func (w *world) rooms(soon bool) (rooms []admit.Card) {
	for _, c := range w.cards {
		view := watchdog.View{Allocated: map[share.ID]share.Bytes{}, Returning: map[share.ID]share.Bytes{}, Unlisted: c.outsider}
		if c.broken {
			view.Withheld = errors.New("it needs a reset")
		}
		for _, p := range w.on(c) {
			if p.ended {
				view.Returning[p.ID] = p.held
			} else {
				view.Allocated[p.ID] = p.held
			}
		}
		room := c.Room(view, w.store.Tenants(), soon)
		if c.cordoned && !c.broken {
			room.Problem, room.Cordoned = "cordoned", true
		}
		rooms = append(rooms, room)
	}
	return rooms
}

// on gives the programs that have room booked on a card.
func (w *world) on(c *card) (all []*program) {
	for _, p := range w.programs {
		if t := w.tenant(p); t != nil && !t.OffCards() && t.Share.Index(c.Card.Card.UUID) >= 0 {
			all = append(all, p)
		}
	}
	return all
}

func (w *world) State() State {
	w.steps.Load()
	state := State{Now: time.Now(), Cards: w.rooms(false), Soon: w.rooms(true), Totals: admit.Totals(w.store.Tenants()), HostMemory: w.hostMemory, Policy: w.policy}
	for _, p := range w.programs {
		t := w.tenant(p)
		if t == nil {
			continue
		}
		s := Share{Share: &t.Share, Parked: t.OffCards(), Ending: p.ended, Service: t.Restarts, Ends: t.Ends()}
		for _, g := range t.Share.GPUs {
			s.Uses = append(s.Uses, min(max(p.held, g.Cap), p.held+borrow.Margin))
			s.Image += p.held
		}
		if s.Leaving = p.leaving; p.leaving {
			state.HostMemory -= s.Image
		} else if after := p.Ask.Request.ParkAfter; t.State == client.StateRunning && after > 0 && !p.idleSince.IsZero() && time.Since(p.idleSince) >= after && !w.diskFull {
			s.IdleSince = p.idleSince
		}
		state.HostMemory -= t.Checkpoint.Size("")
		state.Shares = append(state.Shares, s)
	}
	return state
}

func (w *world) Park(ids []share.ID, _ string) bool {
	w.checkParksHelp(ids)
	for _, p := range w.programs {
		if slices.Contains(ids, p.ID) {
			w.park(p)
		}
	}
	return true
}

// submit has a program ask for its share.
func (w *world) submit(p *program) {
	w.made++
	p.ID, p.Since = share.ID(fmt.Sprint(w.made)), time.Now()
	p.Ask.Owner.ID = string(p.ID)
	w.programs = append(w.programs, p)
	w.ask(p)
}

func (w *world) ask(p *program) {
	if waiter, err := NewRequest(p.Queued, w.rooms(false), w.policy); err == nil {
		w.wait(p, waiter)
	} else {
		w.forget(p)
	}
}

func (w *world) wait(p *program, waiter *Waiter) {
	p.waiter = waiter
	w.line.Join(waiter)
	w.call(p)
}

func (w *world) call(p *program) {
	ctx, cancel := context.WithCancel(context.Background())
	line, waiter := w.line, p.waiter
	p.hangUp = cancel
	go func() {
		var d Decision
		if waiter.Waits {
			d, _ = line.Await(ctx, waiter, share.Forever)
		} else {
			d, _ = line.Try(ctx, waiter)
		}
		p.answer = &d
	}()
	synctest.Wait()
}

func (w *world) closeCall(p *program) {
	if p.hangUp != nil {
		p.hangUp()
		synctest.Wait()
	}
	p.hangUp, p.answer = nil, nil
}

func (w *world) leave(p *program) {
	if w.closeCall(p); p.waiter != nil {
		waiter := p.waiter
		p.waiter = nil
		w.line.Leave(waiter)
		synctest.Wait()
	}
}

func (w *world) forget(p *program) {
	w.programs = slices.DeleteFunc(w.programs, func(other *program) bool { return other == p })
	w.after(0, w.onEnd)
}

// pause has a caller stay away for a time.
func (w *world) pause(p *program, d time.Duration) {
	w.closeCall(p)
	waiter := p.waiter
	w.line.Return(waiter)
	synctest.Wait()
	w.after(d, func() {
		if p.waiter == waiter && p.hangUp == nil {
			w.call(p)
		}
	})
}

func (w *world) heard(p *program, d Decision) {
	var err error
	if d.Start == nil {
		w.note("refused", p)
	} else {
		w.checkStart(p, d)
		err = w.book(p, d)
	}
	switch {
	case err != nil && d.Waits:
		w.pause(p, 5*time.Second)
	case d.Class == Wake:
	case d.Class == Growth && w.tenant(p).Share.Auto && (d.Start == nil || err != nil):
		w.end(p, "out of memory")
	case w.tenant(p) == nil:
		w.leave(p)
		w.forget(p)
	default:
		w.leave(p)
	}
}

func (w *world) book(p *program, d Decision) error {
	switch d.Class {
	case Growth:
		return w.edit(p, func(e *store.Edit) error {
			w.note(map[bool]string{false: "grew", true: "booked as it allocated"}[e.Share.Auto], p)
			next := e.In(e.State)
			next.Share.GPUs = d.Start
			return e.Resize(next)
		})
	case Wake:
		return w.edit(p, func(e *store.Edit) error {
			next := e.In(client.StateWaking)
			next.Checkpoint.State = client.StateWaking
			return e.Resize(next)
		})
	}
	r := p.Ask.Request
	e, _ := w.store.Add(nil, func(*tenant.Set) (*tenant.Tenant, error) {
		return &tenant.Tenant{Record: ledger.Record{
			Share: share.Share{ID: p.ID, Owner: p.Ask.Owner, User: r.User, Priority: r.Priority, GPUs: d.Start, Auto: r.Memory.Auto, Created: time.Now()}, Restarts: p.Ask.Restarts,
		}}, nil
	})
	defer e.Close()
	next := e.In(client.StateRunning)
	next.Share.ParkAfterSeconds = r.ParkAfter.Seconds()
	next.Share.SetTimeLimit(r.TimeLimit)
	if err := e.Save(next); err != nil {
		return errors.Join(err, e.Remove())
	}
	if r.TimeLimit != 0 {
		w.after(r.TimeLimit, func() { w.keepTime(p) })
	}
	w.note("started", p)
	w.use(p, p.base, func() { w.cycle(p) })
	return nil
}

// keepTime ends a program whose time is up. The clock of a parked one stands still.
func (w *world) keepTime(p *program) {
	if p.ended {
		return
	}
	if t := w.tenant(p); t.Ran(time.Now()) < t.Share.TimeLimit() {
		w.after(max(t.Share.TimeLimit()-t.Ran(time.Now()), time.Minute), func() { w.keepTime(p) })
	} else {
		w.end(p, "reached its time limit")
	}
}

func (w *world) edit(p *program, change func(*store.Edit) error) error {
	e, err := w.store.Edit(context.Background(), p.ID)
	if err != nil {
		return err
	}
	defer e.Close()
	return change(e)
}

// cycle plays a gap and a peak.
func (w *world) cycle(p *program) {
	if p.cycles--; p.cycles < 0 {
		w.work += p.done
		w.end(p, "finished")
		return
	}
	if p.idlesInGaps {
		p.idleSince = time.Now()
	}
	gap := time.Duration(w.random.ExpFloat64() * float64(p.gap))
	w.after(gap, func() {
		w.use(p, p.peak, func() {
			w.after(p.top, func() {
				p.done += gap + p.top
				w.use(p, p.base, func() { w.cycle(p) })
			})
		})
	})
}

// use is a program's call for memory.
func (w *world) use(p *program, size share.Bytes, then func()) {
	if !p.ended {
		p.need, p.then, p.idleSince = size, then, time.Time{}
		w.wakeIfCalled(p)
	}
}

func (w *world) wakeIfCalled(p *program) {
	if t := w.tenant(p); t.State == client.StateParked && p.idleSince.IsZero() && p.called.IsZero() {
		w.leave(p)
		p.called = time.Now()
		w.wait(p, NewWake(&t.Share, t.Checkpoint, p.called))
	}
}

// park takes a few seconds, and is undone if the disk is full by then.
func (w *world) park(p *program) {
	p.leaving = true
	w.after(2*time.Second, func() {
		if p.ended {
			return
		}
		w.leave(p)
		held := p.held
		if w.edit(p, func(e *store.Edit) error {
			next := e.In(client.StateParking)
			for _, g := range next.Share.GPUs {
				next.Checkpoint.Images = append(next.Checkpoint.Images, ledger.Image{GPU: g.UUID, Size: held})
			}
			if w.diskFull {
				return errors.New("the disk is full")
			}
			_ = e.Move(next)
			next = e.In(client.StateParked)
			next.Checkpoint.State, next.Checkpoint.Since, p.held, p.leaving = client.StateParked, time.Now(), 0, false
			return e.Save(next)
		}) == nil {
			w.note("parked", p)
			w.wakeIfCalled(p)
		}
		p.leaving = false
	})
}

// end leaves a program's memory with the driver for a moment, or with a forked child for longer.
func (w *world) end(p *program, how string) {
	w.note(how, p)
	w.leave(p)
	p.ended, p.leaving, p.then = true, false, nil
	_ = w.edit(p, func(e *store.Edit) error {
		next := e.In(client.StateDraining)
		next.Restarts = false
		return e.Move(next)
	})
	w.after([]time.Duration{time.Second, time.Second, 15 * time.Second}[w.random.IntN(3)], func() {
		_ = w.edit(p, (*store.Edit).Remove)
		w.forget(p)
	})
}

// lend does the watchdog's part, and lets the programs have what their leases allow.
func (w *world) lend() {
	allowed, coming := map[*program]share.Bytes{}, map[*program]bool{}
	for _, c := range w.cards {
		card := borrow.Card{Capacity: c.Usable - c.outsider}
		var on []*program
		var tenants []borrow.Tenant
		for _, p := range w.on(c) {
			if p.ended || p.leaving {
				card.Returning += p.held
				continue
			}
			t := w.tenant(p)
			one := borrow.Tenant{Guarantee: t.Share.Cap(c.Card.Card.UUID), Limit: t.Share.Most(c.Card.Card.UUID), Priority: t.Share.Priority.Rank(), Waits: true, Allocated: p.held}
			if need := w.needs(p); need <= one.Guarantee {
				one.Claim = max(need-p.held, 0)
			} else {
				one.Want = max(need-p.held, 0)
			}
			on, tenants = append(on, p), append(tenants, one)
		}
		leases, short, _ := borrow.Leases(card, tenants)
		if i := borrow.Victim(tenants); short > 0 && i >= 0 {
			w.checkVictim(on[i], tenants[i].Guarantee)
			if on[i].Ask.Request.ParkAfter > 0 && !w.diskFull {
				w.park(on[i])
			} else {
				w.end(on[i], "killed")
			}
			w.lend()
			return
		}
		for i, p := range on {
			if lease, ok := allowed[p]; !ok || leases[i] < lease {
				allowed[p] = leases[i]
			}
			coming[p] = coming[p] || card.Returning > 0
			w.checkGuarantee(c, p, tenants[i], leases[i], card)
		}
	}
	for _, p := range slices.SortedFunc(maps.Keys(allowed), func(a, b *program) int { return slices.Index(w.programs, a) - slices.Index(w.programs, b) }) {
		if w.allocate(p, allowed[p], coming[p]) {
			w.lend()
			return
		}
	}
}

// giveBack lowers an auto share's cap to what it holds.
func (w *world) giveBack(p *program) {
	if t := w.tenant(p); t.Share.Auto && t.Share.GPUs[0].Cap > p.held {
		w.note("gave back", p)
		_ = w.edit(p, func(e *store.Edit) error {
			next := e.In(e.State)
			next.Share.GPUs[0].Cap = p.held
			return e.Save(next)
		})
	}
}

// needs gives what a program is to hold next: one that wakes needs its image first.
func (w *world) needs(p *program) share.Bytes {
	if t := w.tenant(p); t.State == client.StateWaking {
		return t.Checkpoint.Images[0].Size
	}
	return p.need
}

// allocate reports whether a program has moved on.
func (w *world) allocate(p *program, lease share.Bytes, moreIsComing bool) bool {
	t, need := w.tenant(p), w.needs(p)
	switch fits := need <= max(lease, p.held); {
	case t.State == client.StateWaking:
		if !fits || w.diskFull {
			return false
		}
		p.held = need
		_ = w.edit(p, func(e *store.Edit) error {
			next := e.In(client.StateRunning)
			next.Totals, next.Checkpoint = next.ParkingTotals(time.Now()), ledger.Checkpoint{}
			return e.Save(next)
		})
		w.leave(p)
		w.note("woke", p)
		w.wakeWaits, p.called = append(w.wakeWaits, time.Since(p.called)), time.Time{}
	case p.then == nil:
		return false
	case fits:
		then := p.then
		p.held, p.then = need, nil
		w.giveBack(p)
		then()
	case t.Share.Auto && need > t.Share.GPUs[0].Cap:
		if p.waiter == nil {
			next := t.In(t.State)
			next.Share.GPUs[0].Cap = need
			w.wait(p, NewGrowth(&next.Share, time.Now()))
		}
		return false
	case need > t.Share.GPUs[0].Cap && !moreIsComing:
		w.end(p, "out of memory")
	default:
		return false
	}
	return true
}
