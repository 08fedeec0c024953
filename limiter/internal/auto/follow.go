package auto

import (
	"context"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// restTime is how long a cap stays once its tenant has stopped growing or has freed memory.
	restTime = time.Second
	// editPatience is how long a share's headroom waits for another change to that share.
	editPatience = 50 * time.Millisecond
)

// follow makes a round of bookings for one share each time that it is due.
func (b *Booker) follow(ctx context.Context, id share.ID, f *follower) {
	var neededAll time.Time
	for range f.due {
		t := b.Store.Tenants().Get(id)
		if ctx.Err() != nil || t == nil || t.State != client.StateRunning {
			continue
		}
		ahead := restingAhead
		if b.Line.Kept() != nil {
			ahead = 0
		}
		t.Pages.BeginBooking()
		grew, spare := false, false
		for i, g := range t.Share.GPUs {
			d := t.Pages.Demand(i)
			need := Need(d.Charged + d.Want)
			f.needs[i].Store(int64(need))
			switch {
			case d.Want > 0 && need > g.Cap:
				least := Need(d.Charged + d.LeastWant)
				if grew = true; !b.grow(ctx, id, i, need) && (least == need || !b.grow(ctx, id, i, least)) {
					t.Pages.Refuse(i)
					f.needs[i].Store(int64(Need(d.Charged)))
				}
			case d.Charged > g.Cap: // if this fails, the watchdog judges
				grew = b.grow(ctx, id, i, d.Charged/share.MiB*share.MiB+share.MiB)
			default:
				spare = spare || g.Cap > need+min(need, 2*ahead)
			}
		}
		t.Pages.EndBooking()
		if grew || !spare {
			neededAll = time.Now()
		} else if time.Since(neededAll) >= restTime {
			b.shrink(ctx, id, ahead)
		}
	}
}

// grow raises a share's cap on its i-th card to need or more, and reports whether it has.
func (b *Booker) grow(ctx context.Context, id share.ID, i int, need share.Bytes) bool {
	t := b.Store.Tenants().Get(id)
	if t == nil || need > t.Share.Reach(i) {
		return false
	}
	r := b.room()
	more, borrowed := r.more(&t.Share, i)
	if harmless := t.Share.GPUs[i].Cap + more - borrowed; r.kept == nil && harmless > need {
		// Half of what is left, so that two who grow at once seldom take turns at trimming each other.
		ahead := min(max(need, leastAhead), mostAhead, (harmless-need)/2) / share.MiB * share.MiB
		if b.book(ctx, id, i, need+ahead) {
			return true
		}
	}
	if need > t.Share.GPUs[i].Cap+more {
		b.Sample(ctx)
	}
	b.Trim(ctx)
	return b.book(ctx, id, i, need)
}

// book asks the scheduler for one cap. It opens no Edit while it waits, so that the share can be trimmed, changed or ended.
func (b *Booker) book(ctx context.Context, id share.ID, i int, size share.Bytes) bool {
	t := b.Store.Tenants().Get(id)
	if t == nil || t.State != client.StateRunning {
		return t != nil // a share that is being parked is not refused; its call goes on waiting
	}
	larger := func(t *tenant.Tenant) *tenant.Tenant {
		next := t.In(t.State)
		next.Share.GPUs[i].Cap = max(next.Share.GPUs[i].Cap, size)
		return next
	}
	w := schedule.NewGrowth(&larger(t).Share, time.Now())
	b.Line.Join(w)
	defer b.Line.Leave(w)
	if d, err := b.Line.Try(ctx, w); err != nil || d.Start == nil {
		b.Log.WithField("share", id).Debugf("cannot book %v: %s", size, d.Why)
		return ctx.Err() != nil // the next daemon answers
	}
	e, err := b.Store.Edit(ctx, id)
	if err != nil {
		return true
	}
	defer e.Close()
	if e.State == client.StateRunning {
		if err = e.Resize(larger(e.Tenant)); err != nil {
			b.Log.WithField("share", id).WithError(err).Errorf("cannot book %v", size)
		}
		showCaps(e.Tenant)
	}
	return err == nil
}

// Trim takes the headroom from every auto share. It comes after a waiter has joined the line, and before its plan.
func (b *Booker) Trim(ctx context.Context) {
	for _, t := range b.Store.Tenants().All() {
		if isServed(t) && slices.ContainsFunc(t.Share.GPUs, func(g share.GPU) bool { return g.Cap > 0 }) {
			b.shrink(ctx, t.Share.ID, 0)
		}
	}
}

// shrink lowers a share's caps to what it needs now, and on each card that it uses leaves it so much ahead.
func (b *Booker) shrink(ctx context.Context, id share.ID, ahead share.Bytes) {
	ctx, cancel := context.WithTimeout(ctx, editPatience)
	defer cancel()
	e, err := b.Store.Edit(ctx, id)
	if err != nil {
		return
	}
	defer e.Close()
	if e.State != client.StateRunning || e.Pages.Lost() {
		return
	}
	next := e.In(e.State)
	for i := range next.Share.GPUs {
		next.Share.GPUs[i].Cap = lower(e, i, ahead)
	}
	if !slices.Equal(next.Share.GPUs, e.Share.GPUs) {
		_ = e.Save(next) // on a full disk, the old caps stay
	}
	showCaps(e.Tenant)
}

// lower has the library keep to a lower cap, and gives the cap that covers all that it may have taken by then.
func lower(e *store.Edit, i int, ahead share.Bytes) share.Bytes {
	old := e.Share.GPUs[i].Cap
	enough := func() share.Bytes {
		d := e.Pages.Demand(i)
		need := Need(d.Charged + d.Want)
		return min(need+min(need, ahead), old)
	}
	first := enough()
	if first == old {
		return old
	}
	e.Pages.SetCap(i, first, e.Share.Reach(i))
	return max(first, enough())
}

func showCaps(t *tenant.Tenant) {
	for i, g := range t.Share.GPUs {
		t.Pages.SetCap(i, g.Cap, t.Share.Reach(i))
	}
}
