// Package pace shares out a card's GPU time, by opening and closing the gates at
// which the tenants' libraries hold their launches.
//
// A card has one Pacer. Its goroutine reads the usage pages, turns them into GPU
// time (meter), decides (arbitrate) and sets the gates. It never calls NVML; a
// second goroutine does, to find tenants that go around their gates (audit).
package pace

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// readCost is how long a usage page is left alone for each byte that was read of
// it. A tenant that claims thousands of slots thus blurs only its own figures.
const readCost = 30 * time.Nanosecond

// Pacer paces the tenants of one card.
type Pacer struct {
	card    *gpu.Card
	tenants func() *tenant.Set
	report  func(client.Event)
	wake    chan struct{}

	// mu is held over memory and the limits pages only, so nobody waits long for it.
	mu     sync.Mutex
	paced  []*tenant.Tenant    // guarded by mu; replaced, never changed
	totals map[share.ID]*total // of every tenant on the card; guarded by mu

	// The rest belongs to the goroutine in Run.
	round  round
	seats  []*seat // in the order of round.claims
	reader pages.Reader
}

type total struct {
	throttled bool
	audit     record
	gpu, held time.Duration
	// shown is the most that gpu has been, so that the figure given out never falls.
	shown time.Duration
}

// seat is a paced tenant, as Run follows it.
type seat struct {
	*tenant.Tenant
	gpu      int
	meter    meter
	reports  []pages.Progress
	nextRead time.Time
}

// New gives a pacer, which closes no gate until Run. tenants and report must not block.
func New(card *gpu.Card, tenants func() *tenant.Set, report func(client.Event)) *Pacer {
	return &Pacer{card: card, tenants: tenants, report: report, wake: make(chan struct{}, 1), totals: map[share.ID]*total{}}
}

// Wake must follow each change to the tenants. Once it returns, the libraries of
// those that are paced time every launch, and queue little.
func (p *Pacer) Wake() {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := p.tenants().On(p.card.UUID)
	p.paced = whoIsPaced(all, p.card.UUID)
	totals := make(map[share.ID]*total, len(all))
	for _, t := range all {
		if totals[t.Share.ID] = p.totals[t.Share.ID]; totals[t.Share.ID] == nil {
			totals[t.Share.ID] = &total{}
		}
		index, paced := t.Share.Index(p.card.UUID), slices.Contains(p.paced, t)
		totals[t.Share.ID].throttled = paced
		t.Pages.SetThrottled(index, paced)
		if !paced {
			t.Pages.SetGate(index, false)
		}
	}
	p.totals = totals
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// whoIsPaced gives those with a ceiling, or all if they compete and one has a guarantee.
func whoIsPaced(all []*tenant.Tenant, uuid string) []*tenant.Tenant {
	gated := slices.DeleteFunc(slices.Clone(all), func(t *tenant.Tenant) bool { return t.Bare || t.Share.Partitioned() })
	if len(gated) > 1 && slices.ContainsFunc(gated, func(t *tenant.Tenant) bool { return termsOf(t, uuid).guarantee > 0 }) {
		return gated
	}
	return slices.DeleteFunc(gated, func(t *tenant.Tenant) bool { return termsOf(t, uuid).ceiling == 0 })
}

func termsOf(t *tenant.Tenant, uuid string) terms {
	granted := terms{guarantee: float64(t.Share.GPUs[t.Share.Index(uuid)].Compute) / 100}
	if t.Share.ComputeLimit < 100 {
		granted.ceiling = float64(t.Share.ComputeLimit) / 100
	}
	return granted
}

// Use gives the GPU time that a tenant has got while it was paced, and how long it was held.
func (p *Pacer) Use(id share.ID) (gpuSeconds, heldSeconds float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.totals[id]
	if t == nil {
		return 0, 0
	}
	t.shown = max(t.shown, t.gpu)
	return t.shown.Seconds(), t.held.Seconds()
}

// Run paces until ctx ends, and then opens the gates. With nobody to pace, it sleeps.
func (p *Pacer) Run(ctx context.Context) {
	if p.card.Err != nil {
		return
	}
	for p.Wake(); ctx.Err() == nil; {
		select {
		case <-p.wake:
			p.pace(ctx)
		case <-ctx.Done():
		}
	}
}

// pace returns when nobody is paced any more.
func (p *Pacer) pace(ctx context.Context) {
	if p.follow(); len(p.seats) == 0 {
		return
	}
	for last := time.Now(); len(p.seats) > 0 && ctx.Err() == nil; {
		// Go's own timers cannot sleep for less than a millisecond. A signal only makes a step early.
		pause := unix.NsecToTimespec(int64(p.round.pause()))
		_ = unix.Nanosleep(&pause, nil)
		if len(p.wake) > 0 {
			<-p.wake
			p.follow()
		}
		now := time.Now()
		p.step(now, now.Sub(last))
		last = now
	}
	for _, s := range p.seats {
		s.Pages.SetGate(s.gpu, false)
	}
}

func (p *Pacer) pacedNow() []*tenant.Tenant {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.paced
}

// follow seats the tenants that are paced now. Those that were keep their standing.
func (p *Pacer) follow() {
	var seats []*seat
	var claims []claim
	for _, t := range p.pacedNow() {
		s, c := &seat{gpu: t.Share.Index(p.card.UUID)}, claim{id: t.Share.ID, standing: newcomer}
		if i := slices.IndexFunc(p.round.claims, func(old claim) bool { return old.id == c.id }); i >= 0 {
			s, c = p.seats[i], p.round.claims[i]
		}
		s.Tenant, c.terms = t, termsOf(t, p.card.UUID)
		seats, claims = append(seats, s), append(claims, c)
	}
	for _, s := range p.seats {
		if !slices.Contains(seats, s) {
			s.Pages.SetGate(s.gpu, false)
		}
	}
	p.seats, p.round.claims = seats, claims
}

func (p *Pacer) step(now time.Time, dt time.Duration) {
	meters, reports := make([]*meter, len(p.seats)), make([][]pages.Progress, len(p.seats))
	for i, s := range p.seats {
		if !now.Before(s.nextRead) {
			var read int
			s.reports, read = p.reader.Progress(s.reports[:0], s.Pages, s.gpu)
			s.nextRead = now.Add(time.Duration(read) * readCost)
		}
		meters[i], reports[i] = &s.meter, s.reports
	}
	for i, did := range measure(meters, reports, dt) {
		p.round.claims[i].activity = did
	}
	before := p.round
	p.round = arbitrate(before, dt)
	for i, s := range p.seats {
		s.Pages.SetGate(s.gpu, p.round.claims[i].closed)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range before.claims {
		if c := &before.claims[i]; p.totals[c.id] != nil {
			p.totals[c.id].gpu += c.used
			if c.held() {
				p.totals[c.id].held += dt
			}
		}
	}
}
