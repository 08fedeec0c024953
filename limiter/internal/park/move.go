package park

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// answerTimeout is longer than a process waits for its calls and then its queued work.
	answerTimeout = 5 * time.Second
	// A checkpoint gets copyTimeout, and a second for each slowestCopy.
	copyTimeout, slowestCopy = 30 * time.Second, 256 * share.MiB
	// restoreSlack is free memory beyond its images that a restore waits for, as far as its cap has it.
	restoreSlack = 128 * share.MiB

	minBackoff, maxBackoff = 10 * time.Second, time.Hour

	cudaNotReady = 600
)

var (
	errBusy  = errors.New("it was still computing")
	errEnded = errors.New("it has ended")
)

// park moves a tenant to host memory, or leaves it to be brought back. Unless it is forced, a call of the tenant's cancels it.
func (p *Parker) park(id share.ID, why string, forced bool) error {
	t := p.Store.Tenants().Get(id)
	if t == nil || t.State != client.StateRunning {
		return errors.New("it is not running")
	}
	began := time.Now()
	t.Pages.Trim(p.ctx) // so that only what is live is copied, and needs room again
	if err := p.bookHostMemory(t, client.StateRunning); err != nil {
		p.fail(id, err, false)
		return err
	}
	err := p.leave(t, forced)
	if err == nil {
		err = p.change(id, client.StateParking, func(e *store.Edit, next *tenant.Tenant) error {
			next.State, next.Away.State, next.Away.Since, t = client.StateParked, client.StateParked, time.Now(), next
			next.Totals.Parks, next.Totals.PeakHostMemory = next.Totals.Parks+1, max(next.Totals.PeakHostMemory, next.Away.Size(""))
			return e.Save(next)
		})
	}
	switch {
	case err == nil:
		p.fail(id, nil, false)
		p.report(t, client.EventPark, t.Away.Size(""), "%v (share %s) was parked in %v, and holds %v of host memory: %s",
			t.Share.Owner, id, time.Since(began).Round(time.Millisecond), t.Away.Size(""), why)
	case errors.Is(err, errBusy) && !forced:
		p.mu.Lock()
		p.noteOf(id).active = time.Now()
		p.mu.Unlock()
	case p.ctx.Err() == nil:
		p.fail(id, fmt.Errorf("it could not be parked: %w", err), true)
	}
	return err
}

// fail keeps a tenant from being tried again for a while, which grows after each attempt that disturbed it. nil ends that.
func (p *Parker) fail(id share.ID, err error, disturbed bool) {
	p.mu.Lock()
	n := p.noteOf(id)
	if n.failure, n.retry = err, time.Now().Add(time.Second); err == nil {
		n.retry, n.backoff = time.Time{}, 0
	} else if disturbed {
		n.backoff = min(max(2*n.backoff, minBackoff), maxBackoff)
		n.retry = time.Now().Add(n.backoff)
	}
	p.mu.Unlock()
	if t := p.Store.Tenants().Get(id); disturbed && t != nil && t.Live() {
		p.report(t, client.EventWarning, 0, "%v (share %s) stays where it is, because %v", t.Share.Owner, id, err)
	}
}

func (p *Parker) report(t *tenant.Tenant, kind client.EventKind, size share.Bytes, format string, args ...any) {
	p.Report(client.Event{Kind: kind, Share: t.Share.ID, Owner: t.Share.Owner, Use: size, Message: fmt.Sprintf(format, args...)})
}

// bookHostMemory examines a tenant anew, and books what it now holds.
func (p *Parker) bookHostMemory(t *tenant.Tenant, from client.State) error {
	p.Cards.Of(&t.Share).Sample(p.ctx)
	images, err := p.examine(t)
	if err != nil {
		return err
	}
	return p.change(t.Share.ID, from, func(e *store.Edit, next *tenant.Tenant) error {
		next.State, next.Away = client.StateParking, ledger.Away{State: client.StateParking, Images: images}
		return e.Grow(next, func(others *tenant.Set) error { return p.budget(next.Away.Size(""), others) })
	})
}

// leave takes a tenant's processes through the steps, until they hold nothing on a card.
func (p *Parker) leave(t *tenant.Tenant, forced bool) error {
	if err := p.order(t, pages.Lock, pages.Locked, answerTimeout); err != nil {
		return err
	}
	if _, idle := p.read(t); !forced && idle.Seconds() < t.Share.ParkAfterSeconds {
		return errBusy
	}
	// Only now can it no longer grow.
	if err := p.bookHostMemory(t, client.StateParking); err != nil {
		return err
	}
	size := ledger.Away{Images: p.images(t)}.Size("")
	if err := p.order(t, pages.Leave, pages.Parked, copyTimeout+time.Duration(size/slowestCopy)*time.Second); err != nil {
		return err
	}
	if err := p.order(t, pages.Stay, pages.Parked, answerTimeout); err != nil {
		return err
	}
	own := p.Cards.Of(&t.Share)
	if !retry.For(p.ctx, answerTimeout, 10*time.Millisecond, func() bool {
		own.Sample(p.ctx)
		return own.Watched() && ledger.Away{Images: p.images(t)}.Size("") == 0
	}) {
		return errors.New("NVML still showed its memory on the GPU")
	}
	return nil
}

// order gives an order, and waits until every process has reached a state.
func (p *Parker) order(t *tenant.Tenant, step pages.Step, state pages.ProcessState, timeout time.Duration) (err error) {
	order := t.Pages.Give(step)
	if !p.await(t, timeout, func() bool {
		reports, _ := t.Pages.Parking()
		for _, r := range reports {
			if r.Refused == order && r.Error == cudaNotReady {
				err = errBusy
			} else if r.Refused == order || r.State == pages.Broken {
				err = fmt.Errorf("the driver or the kernel refused (CUDA error %d)", r.Error)
			}
			if r.Refused == order && obstacles[r.Obstacle] != "" {
				err = fmt.Errorf("%s (CUDA error %d)", obstacles[r.Obstacle], r.Error)
			}
		}
		return err != nil || !slices.ContainsFunc(reports, func(r pages.Report) bool { return r.State != state })
	}) {
		return fmt.Errorf("it did not answer in %v; it may be paused or stopped", timeout)
	}
	return err
}

// await polls, ever more slowly. It gives false after the timeout, or once the tenant or the node has ended.
func (p *Parker) await(t *tenant.Tenant, timeout time.Duration, done func() bool) bool {
	for began := time.Now(); time.Since(began) < timeout && p.ctx.Err() == nil; time.Sleep(min(time.Millisecond+time.Since(began)/100, tick)) {
		if now := p.Store.Tenants().Get(t.Share.ID); now == nil || !now.Live() {
			return false
		}
		if done() {
			return true
		}
	}
	return false
}

// bringBack finishes a wake, or undoes a park. The tenant's room is booked.
func (p *Parker) bringBack(id share.ID) (err error) {
	defer func() {
		if err != nil {
			time.Sleep(tick) // before it is started again
		}
	}()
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
			next.State, next.Away.State, t = client.StateWaking, client.StateWaking, next
			return e.Move(next)
		}); err != nil {
			return err
		}
	}
	began := time.Now()
	if !p.await(t, share.Forever, func() bool { return p.letRun(t) }) {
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
	away := ledger.Away{Images: slices.DeleteFunc(slices.Clone(t.Away.Images), hasEnded)}
	for _, c := range own {
		view, image := c.View(), away.Size(c.Card.UUID)
		missing, slack := image-view.Held[t.Share.ID], min(max(t.Share.Cap(c.Card.UUID)-image, 0), restoreSlack)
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

// finish records that a tenant runs again.
func (p *Parker) finish(t *tenant.Tenant, began, restoring time.Time, broken *pages.Report) error {
	now, away := time.Now(), t.Away
	if !t.Called.IsZero() {
		began = t.Called
	}
	p.mu.Lock()
	p.noteOf(t.Share.ID).active = now
	p.mu.Unlock()
	err := p.change(t.Share.ID, client.StateWaking, func(e *store.Edit, next *tenant.Tenant) error {
		if next.Totals = next.ParkingTotals(now); !away.Since.IsZero() {
			took := now.Sub(began).Seconds()
			next.Totals.Wakes, next.Totals.WakeSeconds, next.Totals.LastWakeSeconds = next.Totals.Wakes+1, next.Totals.WakeSeconds+took, took
		}
		next.State, next.Away, next.Called = client.StateRunning, ledger.Away{}, time.Time{}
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
