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
			next.State, next.Checkpoint.State, next.Checkpoint.Since, t = client.StateParked, client.StateParked, time.Now(), next
			next.Totals.Parks, next.Totals.PeakHostMemory = next.Totals.Parks+1, max(next.Totals.PeakHostMemory, next.Checkpoint.Size(""))
			return e.Save(next)
		})
	}
	switch {
	case err == nil:
		p.fail(id, nil, false)
		p.report(t, client.EventPark, t.Checkpoint.Size(""), "%v (share %s) was parked in %v, and holds %v of host memory: %s",
			t.Share.Owner, id, time.Since(began).Round(time.Millisecond), t.Checkpoint.Size(""), why)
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
	return p.change(t.Share.ID, from, func(e *store.Edit, next *tenant.Tenant) error {
		p.booking.Lock()
		defer p.booking.Unlock()
		images, err := p.examine(t)
		if err != nil {
			return err
		}
		next.State, next.Checkpoint = client.StateParking, ledger.Checkpoint{State: client.StateParking, Images: images}
		return e.Resize(next)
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
	size := ledger.Checkpoint{Images: p.images(t)}.Size("")
	if err := p.order(t, pages.Leave, pages.Parked, copyTimeout+time.Duration(size/slowestCopy)*time.Second); err != nil {
		return err
	}
	if err := p.order(t, pages.Stay, pages.Parked, answerTimeout); err != nil {
		return err
	}
	own := p.Cards.Of(&t.Share)
	if !retry.For(p.ctx, answerTimeout, 10*time.Millisecond, func() bool {
		own.Sample(p.ctx)
		return own.Watched() && ledger.Checkpoint{Images: p.images(t)}.Size("") == 0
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
