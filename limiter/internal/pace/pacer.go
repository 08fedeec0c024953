// Package pace shares out GPU time, by opening and closing the gates at which the
// tenants' libraries hold back their launches. It keeps one rule:
//
// A busy tenant gets at least its guarantee, or what it would get alone if that is less; nobody
// passes a ceiling; and each card does at least 95% of the work that it could do within those bounds.
//
// A card takes turns among its contexts by itself, and wastes nothing. So a tenant is held back
// only for its ceiling, for a higher priority, or for one that is further behind its share
// and is waiting for the card. A share has one account, and all of its gates move together.
//
// A node has one Pacer. Its goroutine reads the usage pages (roster), turns them into GPU time
// (meter), charges that (account) and decides (arbitrate). It never calls NVML, whose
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

// Pacer throttles the tenants of a node.
type Pacer struct {
	cards    []*gpu.Card
	tenants  func() *tenant.Set
	report   func(client.Event)
	notifier *pages.Notifier
	// throttled is set after each change, until Run has taken it up.
	throttled atomic.Pointer[[]grant]

	// mu is held over memory and the limits pages only, so nobody waits long for it.
	mu     sync.Mutex
	totals []map[share.ID]*total // of every tenant, by card; guarded by mu
}

type total struct {
	throttled     bool
	audit         record
	gpu, heldBack time.Duration
	// shown is the most that gpu has been, so that the figure given out never falls.
	shown time.Duration
}

// grant is a tenant that has gates.
type grant struct {
	*tenant.Tenant
	terms
	// indexes gives the node's index of each of its GPUs, or -1 for one that the node has lost.
	indexes []int
}

// New gives a pacer, which closes no gate until Run. tenants and report must not block.
func New(cards []*gpu.Card, tenants func() *tenant.Set, report func(client.Event)) *Pacer {
	return &Pacer{cards: cards, tenants: tenants, report: report, notifier: pages.NewNotifier(), totals: make([]map[share.ID]*total, len(cards))}
}

// Notify must follow each change to the tenants. Once it returns, the libraries of
// those that are throttled time every launch, and queue little.
func (p *Pacer) Notify() {
	p.mu.Lock()
	defer p.mu.Unlock()
	tenants := p.tenants()
	for i, c := range p.cards {
		before := p.totals[i]
		p.totals[i] = map[share.ID]*total{}
		for _, t := range tenants.On(c.UUID) {
			p.totals[i][t.Share.ID] = cmp.Or(before[t.Share.ID], &total{})
		}
	}
	grants := p.grants(tenants)
	throttled := throttledCards(grants)
	grants = slices.DeleteFunc(grants, func(g grant) bool {
		on := g.cards&throttled != 0
		for gpu, index := range g.indexes {
			if g.Pages.SetThrottled(gpu, on, g.outranked()); index >= 0 {
				p.totals[index][g.Share.ID].throttled = on
			}
		}
		return !on
	})
	p.throttled.Store(&grants)
	p.notifier.Interrupt()
}

func (p *Pacer) grants(tenants *tenant.Set) (all []grant) {
	var present [priorities]cardSet
	for _, t := range tenants.All() {
		if t.NoLibrary || t.Share.Partitioned() {
			continue
		}
		g := grant{Tenant: t, terms: terms{guarantee: 1, priority: normal + priority(t.Share.Priority.Rank())}}
		if t.Share.ComputeLimit < 100 {
			g.ceiling = float64(t.Share.ComputeLimit) / 100
		}
		for _, part := range t.Share.GPUs {
			index := slices.IndexFunc(p.cards, func(c *gpu.Card) bool { return c.UUID == part.UUID })
			if g.indexes = append(g.indexes, index); index >= 0 {
				g.cards |= 1 << index
			}
			g.guarantee = min(g.guarantee, float64(part.Compute)/100)
		}
		present[g.priority] |= g.cards
		all = append(all, g)
	}
	for i := range all {
		all[i].compare(present)
	}
	return all
}

// throttledCards gives the cards on which a ceiling, a priority or a guarantee has an effect. All their
// tenants are timed, or one's turns would be taken for another's, and so are those tenants' other cards.
func throttledCards(all []grant) (throttled cardSet) {
	var used, shared cardSet
	for _, g := range all {
		used, shared = used|g.cards, shared|used&g.cards
	}
	for before := ^throttled; throttled != before; {
		before = throttled
		for _, g := range all {
			if g.ceiling > 0 || g.outranks() || g.guarantee > 0 && g.cards&shared != 0 || g.cards&throttled != 0 {
				throttled |= g.cards
			}
		}
	}
	return throttled
}

// Use gives the GPU time that a tenant has got on a card, and how long it was held back.
func (p *Pacer) Use(card *gpu.Card, id share.ID) (gpuSeconds, heldSeconds float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.totals[card.Index][id]
	if t == nil {
		return 0, 0
	}
	t.shown = max(t.shown, t.gpu)
	return t.shown.Seconds(), t.heldBack.Seconds()
}

// Run throttles until ctx ends, and then opens the gates. With nobody to throttle, it sleeps.
func (p *Pacer) Run(ctx context.Context) {
	defer context.AfterFunc(ctx, p.Notify)()
	r := roster{notifier: p.notifier, report: p.report, byWatch: map[pages.Watch]*followed{}}
	defer r.follow(nil)
	var touched []pages.Watch
	p.Notify()
	for last := time.Now(); ctx.Err() == nil; {
		if grants := p.throttled.Swap(nil); grants != nil {
			r.follow(*grants)
		}
		if len(r.all) == 0 {
			touched, last = p.notifier.Sleep(time.Hour), time.Now()
			continue
		}
		now := time.Now()
		awake := r.read(now, now.Sub(last), touched)
		pause := arbitrate(awake, len(p.cards), now.Sub(last))
		r.setGates()
		p.count(awake, now.Sub(last))
		if last = now; len(touched) > 0 {
			pause -= notifyPause
			_ = unix.Nanosleep(&unix.Timespec{Nsec: int64(notifyPause)}, nil)
		}
		touched = p.notifier.Sleep(pause)
	}
}

// count adds a round that lasted dt to the totals.
func (p *Pacer) count(awake []*contender, dt time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range awake {
		for _, part := range c.parts {
			if t := p.totals[part.card][c.id]; t != nil {
				if t.gpu += part.used; c.closed && part.waiting {
					t.heldBack += dt
				}
			}
		}
	}
}
