package park

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// restoreSlack is free memory beyond its images that a restore waits for, as far as its cap has it.
	restoreSlack = 128 * share.MiB
	// restoreOffer is how long memory is held for a restore that does not begin, and how long it is then left to others.
	restoreOffer = time.Second
)

// startWake puts a tenant in the line at once. It stays there until it runs, since a borrower needs more than its guarantee.
func (p *Parker) startWake(id share.ID) {
	p.mu.Lock()
	moving := p.noteOf(id).move != nil
	p.mu.Unlock()
	t := p.Store.Tenants().Get(id)
	if moving || t == nil || !t.Live() || t.State == client.StateRunning {
		return
	}
	w := schedule.NewWake(&t.Share, t.Checkpoint, cmp.Or(t.WantsToWake, time.Now()))
	p.Line.Join(w)
	m := p.start(id, false, func() error { return p.wake(t, w) })
	go func() { <-m.done; p.Line.Leave(w) }()
}

func (p *Parker) wake(t *tenant.Tenant, w *schedule.Waiter) (err error) {
	id := t.Share.ID
	defer func() {
		if err != nil {
			time.Sleep(tick) // before it is started again
		}
	}()
	for d := (schedule.Decision{}); d.Start == nil; {
		if d, err = p.Line.Await(p.ctx, w, tick); err != nil || p.Store.Tenants().Get(id) != t {
			return err // the next round takes up what has changed
		}
	}
	if t.State == client.StateParked {
		if err := p.book(id); err != nil {
			return err
		}
	}
	return p.bringBack(id)
}

// book takes the room that a parked tenant has been granted.
func (p *Parker) book(id share.ID) error {
	return p.change(id, client.StateParked, func(e *store.Edit, next *tenant.Tenant) error {
		next.State, next.Checkpoint.State = client.StateWaking, client.StateWaking
		for i := range next.Share.GPUs {
			next.Pages.SetLease(i, 1) // its guarantee may be lent out
		}
		err := e.Resize(next)
		if err != nil && p.recentFailure(id) == nil {
			p.fail(id, fmt.Errorf("it cannot wake yet: %w", err), true)
		}
		return err
	})
}

// bringBack finishes a wake, or undoes a park. The tenant's room is booked.
func (p *Parker) bringBack(id share.ID) error {
	t := p.Store.Tenants().Get(id)
	if t == nil || t.State != client.StateParking && t.State != client.StateWaking {
		return nil
	}
	if t.State == client.StateParking {
		if t.Pages.Order().Step() == pages.Stay {
			t.Pages.Give(pages.Leave) // its room was never given up
		}
		// A restart makes the same move, so a full disk need not keep it locked.
		if err := p.change(id, client.StateParking, func(e *store.Edit, next *tenant.Tenant) error {
			next.State, next.Checkpoint.State, t = client.StateWaking, client.StateWaking, next
			return e.Move(next)
		}); err != nil {
			return err
		}
	}
	began := time.Now()
	if !p.await(t, share.Forever, func() bool { return p.letRun(t) && p.obeys(t) }) {
		return errEnded
	}
	restoring := time.Now()
	var broken *pages.Report
	if !p.await(t, share.Forever, func() bool {
		reports, _ := t.Pages.Parking()
		if i := slices.IndexFunc(reports, func(r pages.Report) bool { return r.State == pages.Broken }); i >= 0 {
			broken = &reports[i]
		}
		return !slices.ContainsFunc(reports, func(r pages.Report) bool { return r.State != pages.Running && r.State != pages.Broken })
	}) {
		return errEnded
	}
	return p.finish(t, began, restoring, broken)
}

// letRun orders Run if a restore would find its memory, and reports whether that is the order.
func (p *Parker) letRun(t *tenant.Tenant) bool {
	step := t.Pages.Order().Step()
	if step == pages.Run {
		return true
	}
	own := p.Cards.Of(&t.Share)
	own.Sample(p.ctx)
	away := ledger.Checkpoint{Images: slices.DeleteFunc(slices.Clone(t.Checkpoint.Images), hasEnded)}
	for _, c := range own {
		view, image := c.View(), away.Size(c.Card.UUID)
		missing, slack := image-view.Allocated[t.Share.ID], min(max(t.Share.Cap(c.Card.UUID)-image, 0), restoreSlack)
		if step != pages.Lock && missing > 0 && (view.Err != nil || c.Total-c.Card.Reserved-view.Used < missing+slack) {
			return false
		}
	}
	leased := func() bool {
		return !slices.ContainsFunc(t.Share.GPUs, func(g share.GPU) bool {
			lease := t.Pages.Lease(t.Share.Index(g.UUID))
			return lease != 0 && lease < min(away.Size(g.UUID), t.Share.Most(g.UUID))
		})
	}
	// As a library does for an allocation, we count the memory as held first, and read the lease afterwards.
	if step == pages.Stay {
		if !leased() {
			return false
		}
		if t.Pages.Give(pages.Leave); !leased() {
			t.Pages.Give(pages.Stay)
			return false
		}
	}
	t.Pages.Give(pages.Run)
	return true
}

// obeys reports whether each process of a tenant follows the order Run. If one does not, as when it is stopped, the order is
// taken back, and the others leave again: the memory that is held for its restore may be an owner's, and no kill could free it.
func (p *Parker) obeys(t *tenant.Tenant) bool {
	some := func(state pages.ProcessState) bool {
		reports, _ := t.Pages.Parking()
		return slices.ContainsFunc(reports, func(r pages.Report) bool { return r.State == state })
	}
	for !p.await(t, restoreOffer, func() bool { return !some(pages.Parked) }) {
		if !p.await(t, share.Forever, func() bool { return !some(pages.Restoring) }) {
			return false
		}
		if !some(pages.Parked) {
			break
		}
		pause := restoreOffer
		if some(pages.Running) {
			pause = minBackoff // each try has the others copied there and back
		}
		// A process says that it restores first, and reads the order again afterwards.
		if t.Pages.Give(pages.Stay); some(pages.Parked) && !some(pages.Restoring) {
			p.await(t, pause, func() bool { return false })
			return false
		}
		t.Pages.Give(pages.Run)
	}
	return true
}

// finish records that a tenant runs again.
func (p *Parker) finish(t *tenant.Tenant, began, restoring time.Time, broken *pages.Report) error {
	now, away := time.Now(), t.Checkpoint
	if !t.WantsToWake.IsZero() {
		began = t.WantsToWake
	}
	p.mu.Lock()
	p.noteOf(t.Share.ID).active = now
	p.mu.Unlock()
	err := p.change(t.Share.ID, client.StateWaking, func(e *store.Edit, next *tenant.Tenant) error {
		if next.Totals = next.ParkingTotals(now); !away.Since.IsZero() {
			took := now.Sub(began).Seconds()
			next.Totals.Wakes, next.Totals.WakeSeconds, next.Totals.LastWakeSeconds = next.Totals.Wakes+1, next.Totals.WakeSeconds+took, took
		}
		next.State, next.Checkpoint, next.WantsToWake = client.StateRunning, ledger.Checkpoint{}, time.Time{}
		return e.Save(next)
	})
	switch {
	case err != nil:
	case broken != nil:
		p.report(t, client.EventWarning, away.Size(""), "the driver could not bring back a process of %v (share %s), whose CUDA calls now fail (CUDA error %d). "+
			"Start it again without park-after, and see `dmesg`", t.Share.Owner, t.Share.ID, broken.Error)
	case !away.Since.IsZero():
		p.report(t, client.EventWake, away.Size(""), "%v (share %s) woke in %v, of which it waited %v for room",
			t.Share.Owner, t.Share.ID, now.Sub(began).Round(time.Millisecond), restoring.Sub(began).Round(time.Millisecond))
	}
	return err
}
