package park

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var errNoRoom = errors.New("its room is not free")

// line gives the parked tenants that are to wake, by priority and then by age, with their needs.
func line(tenants *tenant.Set) (called []*tenant.Tenant, needs []admit.Need) {
	called = slices.DeleteFunc(slices.Clone(tenants.All()), func(t *tenant.Tenant) bool { return t.State != client.StateParked || t.Called.IsZero() })
	slices.SortStableFunc(called, func(a, b *tenant.Tenant) int {
		return cmp.Or(cmp.Compare(b.Share.Priority.Rank(), a.Share.Priority.Rank()), a.Called.Compare(b.Called))
	})
	for _, t := range called {
		needs = append(needs, admit.ToWake(t.Share.GPUs))
	}
	return called, needs
}

// serve books the room of those that can wake, and makes room for the others and for the queue.
func (p *Parker) serve() {
	queued := p.Queued()
	if called, _ := line(p.Store.Tenants()); len(called) == 0 && len(queued) == 0 {
		return
	}
	p.Cards.Sample(p.ctx)
	tenants := p.Store.Tenants()
	called, needs := line(tenants)
	_, fits := admit.MakeRoom(p.Rooms(tenants, false), needs, nil, 0)
	for i, t := range called {
		if id := t.Share.ID; fits[i] {
			p.book(id, needs[:i+1], called[:i])
		}
	}
	p.makeRoom(p.Store.Tenants(), queued)
}

// book takes the room of the last of needs, after those of the tenants before it that still wait.
func (p *Parker) book(id share.ID, needs []admit.Need, before []*tenant.Tenant) {
	err := p.change(id, client.StateParked, func(e *store.Edit, next *tenant.Tenant) error {
		next.State, next.Away.State = client.StateWaking, client.StateWaking
		for i := range next.Share.GPUs {
			next.Pages.SetLease(i, 1) // its guarantee may be lent out
		}
		return e.Grow(next, func(others *tenant.Set) error {
			var waiting []admit.Need
			for i, t := range before {
				if now := others.Get(t.Share.ID); now != nil && now.State == client.StateParked {
					waiting = append(waiting, needs[i])
				}
			}
			if _, fits := admit.MakeRoom(p.Rooms(others, false), append(waiting, needs[len(before)]), nil, 0); !fits[len(waiting)] {
				return errNoRoom
			}
			return nil
		})
	})
	if err == nil {
		p.start(id, func() error { return p.bringBack(id) })
	} else if client.CodeOf(err) == "" && !errors.Is(err, errNoRoom) && !errors.Is(err, store.ErrEnded) && p.recentFailure(id) == nil {
		p.fail(id, fmt.Errorf("it cannot wake yet: %w", err), true)
		time.Sleep(tick) // the attempt has woken the loop
	}
}

// MakeRoomFor has idle tenants parked for a request that tenants left no room for. It reports whether room is on its way.
func (p *Parker) MakeRoomFor(ask client.Ask, tenants *tenant.Set) bool {
	return p.HostMemory > 0 && p.makeRoom(tenants, append(p.Queued(), ask))
}

// makeRoom starts the parks that those to wake, and then asks, need. It reports whether the last fits then, and only then.
func (p *Parker) makeRoom(tenants *tenant.Set, asks []client.Ask) bool {
	called, needs := line(tenants)
	totals, rooms := admit.Totals(tenants), p.Rooms(tenants, true)
	for _, ask := range asks {
		needs = append(needs, admit.ToStart(ask, totals[ask.Request.User], p.Policy))
	}
	if len(needs) == 0 {
		return false
	}
	var whom share.Owner
	_, fitsNow := admit.MakeRoom(rooms, needs, nil, 0)
	if i := slices.Index(fitsNow, false); i < 0 {
		return false
	} else if i < len(called) {
		whom = called[i].Share.Owner
	} else {
		whom = asks[i-len(called)].Owner
	}

	idle, leaving, hostRoom := p.candidates(tenants)
	for {
		chosen, fits := admit.MakeRoom(admit.Without(rooms, leaving...), needs, idle, hostRoom)
		// Examining a tenant reads files, so it is done only for the chosen.
		if i := slices.IndexFunc(chosen, func(t admit.Idle) bool { _, err := p.examine(tenants.Get(t.ID)); return err != nil }); i >= 0 {
			idle = slices.DeleteFunc(idle, func(t admit.Idle) bool { return t.ID == chosen[i].ID })
			continue
		}
		for _, t := range chosen {
			p.start(t.ID, func() error { return p.park(t.ID, fmt.Sprintf("it was idle, and %v needed room", whom), false) })
		}
		return fits[len(needs)-1] && !fitsNow[len(needs)-1]
	}
}

// candidates gives the tenants that may be parked, the longest idle first, and those that are being parked.
func (p *Parker) candidates(tenants *tenant.Set) (idle, leaving []admit.Idle, hostRoom share.Bytes) {
	hostRoom = p.HostMemory - HostMemoryUsed(tenants)
	now := p.Store.Tenants()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range tenants.All() {
		if t.Share.ParkAfterSeconds == 0 || t.State != client.StateRunning && t.State != client.StateParking {
			continue
		}
		n, one := p.noteOf(t.Share.ID), admit.Idle{ID: t.Share.ID, GPUs: t.Share.GPUs, Image: ledger.Away{Images: p.images(t)}.Size("")}
		switch latest := now.Get(one.ID); {
		case t.State == client.StateParking:
			leaving = append(leaving, one)
		case latest == nil:
		case latest.OffCards() || n.move != nil && latest.Away.State != client.StateWaking:
			leaving, hostRoom = append(leaving, one), hostRoom-one.Image
		case n.move == nil && time.Since(n.active).Seconds() >= t.Share.ParkAfterSeconds && time.Now().After(n.retry):
			idle = append(idle, one)
		}
	}
	slices.SortStableFunc(idle, func(a, b admit.Idle) int { return p.notes[a.ID].active.Compare(p.notes[b.ID].active) })
	return idle, leaving, hostRoom
}
