// Package pace shares out a card's GPU time, by opening and closing the gates at
// which the tenants' libraries hold back their launches.
//
// A card has one Pacer. Its goroutine reads the usage pages, turns them into GPU
// time (meter), decides (arbitrate) and sets the gates. It never calls NVML, whose
// figures come through Observe and find the tenants that go around their gates.
package pace

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// notifyPause is the least time between two rounds that tenants bring about.
const notifyPause = 200 * time.Microsecond

// Pacer throttles the tenants of one card.
type Pacer struct {
	card     *gpu.Card
	tenants  func() *tenant.Set
	report   func(client.Event)
	notifier *pages.Notifier
	changed  atomic.Bool

	// mu is held over memory and the limits pages only, so nobody waits long for it.
	mu        sync.Mutex
	throttled []*tenant.Tenant    // guarded by mu; replaced, never changed
	totals    map[share.ID]*total // of every tenant on the card; guarded by mu
}

type total struct {
	throttled     bool
	audit         record
	gpu, heldBack time.Duration
	// shown is the most that gpu has been, so that the figure given out never falls.
	shown time.Duration
}

// New gives a pacer, which closes no gate until Run. tenants and report must not block.
func New(card *gpu.Card, tenants func() *tenant.Set, report func(client.Event)) *Pacer {
	return &Pacer{card: card, tenants: tenants, report: report, notifier: pages.NewNotifier(), totals: map[share.ID]*total{}}
}

// Notify must follow each change to the tenants. Once it returns, the libraries of
// those that are throttled time every launch, and queue little.
func (p *Pacer) Notify() {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := p.tenants().On(p.card.UUID)
	gated := slices.DeleteFunc(slices.Clone(all), func(t *tenant.Tenant) bool { return t.NoLibrary || t.Share.Partitioned() })
	granted := termsOn(p.card.UUID, gated)
	throttled := needsThrottling(granted)
	totals := make(map[share.ID]*total, len(all))
	for _, t := range all {
		totals[t.Share.ID] = cmp.Or(p.totals[t.Share.ID], &total{})
	}
	for i, t := range gated {
		totals[t.Share.ID].throttled = throttled
		index := t.Share.Index(p.card.UUID)
		t.Pages.SetShortQueue(index, granted[i].outranked)
		t.Pages.SetThrottled(index, throttled)
		if !throttled {
			t.Pages.SetGate(index, false)
		}
	}
	if p.totals, p.throttled = totals, nil; throttled {
		p.throttled = gated
	}
	p.changed.Store(true)
	p.notifier.Interrupt()
}

// needsThrottling decides for all the tenants of a card together. A ceiling needs its
// neighbours timed too, or their turns on the card would be taken for the tenant's own.
func needsThrottling(all []terms) bool {
	return slices.ContainsFunc(all, func(t terms) bool { return t.ceiling > 0 || t.outranks || t.guarantee > 0 && len(all) > 1 })
}

// termsOn gives the terms of each of a card's tenants.
func termsOn(uuid string, tenants []*tenant.Tenant) []terms {
	all, lowest, highest := make([]terms, len(tenants)), high, low
	for i, t := range tenants {
		all[i] = terms{guarantee: float64(t.Share.GPUs[t.Share.Index(uuid)].Compute) / 100, priority: priority(t.Share.Priority.Rank())}
		if t.Share.ComputeLimit < 100 {
			all[i].ceiling = float64(t.Share.ComputeLimit) / 100
		}
		lowest, highest = min(lowest, all[i].priority), max(highest, all[i].priority)
	}
	for i := range all {
		all[i].outranks, all[i].outranked = all[i].priority > lowest, all[i].priority < highest
	}
	return all
}

// Use gives the GPU time that a tenant has got, and how long it was held back.
func (p *Pacer) Use(id share.ID) (gpuSeconds, heldSeconds float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.totals[id]
	if t == nil {
		return 0, 0
	}
	t.shown = max(t.shown, t.gpu)
	return t.shown.Seconds(), t.heldBack.Seconds()
}

// Run throttles until ctx ends, and then opens the gates. With nobody to throttle, it sleeps.
func (p *Pacer) Run(ctx context.Context) {
	if p.card.Err != nil {
		return
	}
	defer context.AfterFunc(ctx, p.Notify)()
	r := roster{notifier: p.notifier, report: p.report, byWatch: map[pages.Watch]*followed{}}
	defer r.follow(nil, p.card.UUID)
	var touched []pages.Watch
	p.Notify()
	for last := time.Now(); ctx.Err() == nil; {
		if p.changed.Swap(false) {
			r.follow(p.throttledNow(), p.card.UUID)
		}
		if len(r.all) == 0 {
			touched, last = p.notifier.Sleep(time.Hour), time.Now()
			continue
		}
		now := time.Now()
		p.count(r.step(now, now.Sub(last), touched), now.Sub(last))
		last = now
		pause := r.round.pause()
		if len(touched) > 0 {
			pause -= notifyPause
			_ = unix.Nanosleep(&unix.Timespec{Nsec: int64(notifyPause)}, nil)
		}
		touched = p.notifier.Sleep(pause)
	}
}

func (p *Pacer) throttledNow() []*tenant.Tenant {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.throttled
}

// count adds a round that lasted dt to the totals.
func (p *Pacer) count(r round, dt time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range r.contenders {
		if c := &r.contenders[i]; p.totals[c.id] != nil {
			p.totals[c.id].gpu += c.used
			if c.heldBack() {
				p.totals[c.id].heldBack += dt
			}
		}
	}
}
