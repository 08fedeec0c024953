package auto

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// period is how often each share is looked at unasked. That finds what it has freed, and what no hook has seen.
const period = time.Second / 2

// Options are what a Booker works with.
type Options struct {
	Store *store.Store
	Line  *schedule.Scheduler
	// Rooms gives the cards as they were at the last Sample.
	Rooms  func() []admit.Card
	Sample func(context.Context)
	Policy func() admit.Policy
	Log    logrus.FieldLogger
}

// Booker serves a node's auto shares. Each has a goroutine, as its growth may wait for room that is on its way.
type Booker struct {
	Options
	notifier *pages.Notifier
	// followers has a *follower for each share, by its id.
	followers sync.Map
}

type follower struct {
	watch pages.Watch
	due   chan struct{}
	// needs has, for each of the share's cards, the least cap that would do when it was last looked at.
	needs []atomic.Int64
}

// New gives a Booker that does nothing until Run.
func New(o Options) *Booker {
	return &Booker{Options: o, notifier: pages.NewNotifier()}
}

// Notify must follow each change to the tenants or the policy.
func (b *Booker) Notify() {
	b.notifier.Interrupt()
}

func isServed(t *tenant.Tenant) bool {
	return t != nil && t.Share.Auto && t.State != client.StatePreparing && !t.Leaving()
}

// Run hears the libraries' calls for more, until ctx ends. With no auto share, it sleeps.
func (b *Booker) Run(ctx context.Context) {
	context.AfterFunc(ctx, b.Notify)
	followers := map[share.ID]*follower{}
	var sampling atomic.Bool
	for tick := time.Now(); ctx.Err() == nil; {
		b.keepFollowers(ctx, followers)
		if len(followers) == 0 {
			b.notifier.Sleep(time.Hour)
			continue
		}
		b.publish()
		touched := b.notifier.Sleep(max(time.Until(tick), 0))
		ticked := !time.Now().Before(tick)
		for _, f := range followers {
			if ticked || slices.Contains(touched, f.watch) {
				retry.Wake(f.due)
			}
		}
		if ticked {
			tick = time.Now().Add(period)
		}
		// This keeps up with processes that have no share. A card that hangs must not hold up the others' tenants.
		if ticked && sampling.CompareAndSwap(false, true) {
			go func() { b.Sample(ctx); sampling.Store(false) }()
		}
	}
}

func (b *Booker) keepFollowers(ctx context.Context, followers map[share.ID]*follower) {
	tenants := b.Store.Tenants()
	for id, f := range followers {
		if !isServed(tenants.Get(id)) {
			b.notifier.Forget(f.watch)
			close(f.due)
			delete(followers, id)
			b.followers.Delete(id)
		}
	}
	for _, t := range tenants.All() {
		if id := t.Share.ID; isServed(t) && followers[id] == nil {
			watch, err := b.notifier.Watch(t.Pages)
			if err != nil {
				b.Log.WithError(err).Warnf("share %s may wait up to %v for each booking", id, period)
			}
			f := &follower{watch: watch, due: make(chan struct{}, 1), needs: make([]atomic.Int64, len(t.Share.GPUs))}
			followers[id] = f
			b.followers.Store(id, f)
			retry.Wake(f.due)
			go b.follow(ctx, id, f)
		}
	}
}

func (b *Booker) room() room {
	return room{b.Rooms(), b.Line.Kept(), admit.Totals(b.Store.Tenants()), b.Policy()}
}

// headroom gives how much of a share's cap on its i-th card it did not need when it was last looked at.
func (b *Booker) headroom(t *tenant.Tenant, i int) share.Bytes {
	if f, ok := b.followers.Load(t.Share.ID); ok && t.State == client.StateRunning {
		return max(t.Share.GPUs[i].Cap-share.Bytes(f.(*follower).needs[i].Load()), 0)
	}
	return 0
}

// publish tells each library what it could have. All headroom counts as free, since it is taken back for whoever asks.
func (b *Booker) publish(newcomers ...*tenant.Tenant) {
	r, served := b.room(), slices.DeleteFunc(slices.Clone(b.Store.Tenants().All()), func(t *tenant.Tenant) bool { return !isServed(t) })
	for _, t := range served {
		for i := range t.Share.GPUs {
			r.release(&t.Share, i, b.headroom(t, i))
		}
	}
	if newcomers != nil {
		served = newcomers
	}
	for _, t := range served {
		for i, g := range t.Share.GPUs {
			needed := t.Share
			needed.GPUs = slices.Clone(needed.GPUs)
			needed.GPUs[i].Cap -= b.headroom(t, i)
			more, _ := r.more(&needed, i)
			t.Pages.SetBookable(i, max(needed.GPUs[i].Cap+more-rounding, g.Cap))
		}
	}
}

// Introduce tells a share that is being made what it could have, so that its first answer is true.
func (b *Booker) Introduce(t *tenant.Tenant) {
	if t.Share.Auto {
		b.publish(t)
	}
}
