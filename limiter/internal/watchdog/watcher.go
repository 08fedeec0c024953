// Package watchdog watches a card through NVML. It tells each tenant's library
// of the memory that no hook sees, and stops a tenant that is past its cap.
//
// A card has one Watcher, whose goroutine alone calls NVML for samples and owns
// the census and the meters. So a hung card delays no other.
package watchdog

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const period = 50 * time.Millisecond

// Options are what all of a node's watchers have in common.
type Options struct {
	// Tenants gives the node's tenants now. It must not block.
	Tenants func() *tenant.Set
	// Report records an event. It must not block.
	Report func(client.Event)
	// ReportOnly records overruns and kills nothing.
	ReportOnly bool
	// Log gets, at debug level, each sample that led to a kill. It may be nil.
	Log logrus.FieldLogger
}

// Watcher watches one card.
type Watcher struct {
	Card *gpu.Card

	options Options
	wake    chan struct{}

	mu    sync.Mutex
	view  View          // guarded by mu
	asked chan struct{} // closed when a sample has renewed view; nil if nobody waits; guarded by mu

	// The rest belongs to the goroutine in Run.
	listing gpu.Listing // scratch
	census  census
	tenants *tenant.Set
	meters  map[share.ID]*meter
	reader  pages.Reader
	costs   contextCosts
	kills   uint64
}

// New gives a watcher, which does nothing until Run.
func New(card *gpu.Card, options Options) *Watcher {
	return &Watcher{
		Card:    card,
		options: options,
		wake:    make(chan struct{}, 1),
		view:    View{Err: card.Err, ContextCost: pages.DefaultContextCost},
		meters:  map[share.ID]*meter{},
		costs:   contextCosts{typical: pages.DefaultContextCost},
	}
}

// Wake has the watcher look at its tenants again. With none, it sleeps until then.
func (w *Watcher) Wake() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// Run watches until ctx ends and NVML has answered.
func (w *Watcher) Run(ctx context.Context) {
	if w.Card.Err != nil {
		return
	}
	if w.census.open() == nil {
		defer w.census.close()
	}
	hung := time.AfterFunc(gpu.Timeout, func() { w.setHealth(gpu.ErrHung) })
	defer hung.Stop()
	for ctx.Err() == nil {
		hung.Reset(gpu.Timeout)
		asked := w.takeAsked()
		err := w.sample()
		var blind error
		if errors.Is(err, gpu.ErrBlind) {
			blind, err = err, nil
		}
		if asked != nil && err == nil {
			err = w.renewView(blind)
		}
		hung.Stop()
		w.setHealth(err)
		if asked != nil {
			close(asked)
		}

		// Every card is watched while the node has any share, since its tenant
		// may turn up on one that it was not granted.
		var tick <-chan time.Time
		if len(w.options.Tenants().All()) > 0 {
			tick = time.After(untilNextPeriod())
		}
		select {
		case <-tick:
		case <-w.wake:
		case <-ctx.Done():
		}
	}
}

var epoch = time.Now()

// untilNextPeriod keeps all cards in step, so that the process wakes once for all.
func untilNextPeriod() time.Duration {
	return period - time.Since(epoch)%period
}

func (w *Watcher) sample() error {
	if w.census.deaths == nil { // it could not be opened
		return gpu.ErrBlind
	}
	missed, err := w.measure()
	if missed && err == nil {
		_, err = w.measure() // a process is waiting to hear what its context cost
	}
	if err != nil {
		return err
	}
	return w.enforce()
}

// measure reads NVML between two readings of the usage pages, and publishes the result.
func (w *Watcher) measure() (missed bool, err error) {
	w.follow(w.options.Tenants())
	for _, m := range w.meters {
		if m.gpu >= 0 {
			m.readBefore(&w.reader)
		}
	}
	w.listing, err = w.Card.Processes(w.listing[:0])
	for _, m := range w.meters {
		if m.gpu >= 0 && m.readAfter(&w.reader) {
			missed = true
		}
	}
	if err != nil {
		w.census.settled = false // the pages were read, and nothing was made of them
		return false, err
	}

	// A process that NVML lists was granted its share before it started, but
	// perhaps after this sample did.
	w.follow(w.options.Tenants())
	changed := w.census.update(w.listing, w.tenants, time.Now())
	if changed {
		w.regroup()
	}
	for _, m := range w.meters {
		if m.gpu >= 0 {
			if changed || !m.steady {
				m.reckon(&w.costs)
			}
			m.publish(&w.costs)
		}
	}
	return missed, nil
}

// regroup gives each meter its tenant's processes.
func (w *Watcher) regroup() {
	for _, m := range w.meters {
		m.members, m.held = m.members[:0], 0
	}
	for _, p := range w.census.members {
		if m := w.meterOf(p.share); m != nil {
			m.add(p)
		}
	}
}

// follow keeps a meter for each tenant of the card.
func (w *Watcher) follow(tenants *tenant.Set) {
	if tenants == w.tenants {
		return
	}
	w.tenants, w.census.settled = tenants, false
	for id, m := range w.meters {
		if m.tenant = tenants.Get(id); m.tenant == nil {
			delete(w.meters, id)
		}
	}
	for _, t := range tenants.On(w.Card.UUID) {
		w.meterOf(t.Share.ID)
	}
}

// meterOf gives nil if there is no such share.
func (w *Watcher) meterOf(id share.ID) *meter {
	m := w.meters[id]
	if m == nil {
		if t := w.tenants.Get(id); t != nil {
			m = &meter{tenant: t, gpu: t.Share.Index(w.Card.UUID)}
			w.meters[id] = m
		}
	}
	return m
}

func (w *Watcher) setHealth(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch was := w.view.Err; {
	case was == nil && err != nil:
		w.options.Report(client.Event{
			Kind: client.EventUnhealthy, GPU: w.Card.UUID,
			Message: fmt.Sprintf("%v takes no new shares, and its tenants are not watched: %v. Look for Xid errors in `dmesg`", w.Card, err),
		})
	case was != nil && err == nil:
		w.options.Report(client.Event{Kind: client.EventHealthy, GPU: w.Card.UUID, Message: fmt.Sprintf("%v answers again", w.Card)})
	}
	w.view.Err = err
}
