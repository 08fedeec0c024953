// Package watchdog watches a card through NVML. It tells each tenant's library
// of the memory that no hook sees, and stops a tenant that is past its cap.
//
// A card has one Watcher, whose goroutine alone calls NVML for samples and owns
// the process snapshot and the meters. So a hung card delays no other.
//
// The cost follows what is active. Each sample reads the card's used memory,
// which takes microseconds. It lists the card's processes, which takes
// milliseconds, only if that or a usage page has moved, or a slow tick is due.
package watchdog

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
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

// Park has a borrower parked, for a reason that names the tenant in need. It reports whether
// that is under way, and must not block.
type Park func(id share.ID, why string) bool

// Watcher watches one card.
type Watcher struct {
	Card *gpu.Card
	// Usable and Reserve are as in admit.Card. They are set before Run.
	Usable, Reserve share.Bytes

	options Options
	wake    chan struct{}

	mu    sync.Mutex
	view  View          // guarded by mu
	asked chan struct{} // closed when a sample has renewed view; nil if nobody waits; guarded by mu

	// The rest belongs to the goroutine in Run.
	park      Park
	lister    *gpu.Lister
	inspector *gpu.Inspector
	unable    error // why no process can be followed on this kernel

	used      share.Bytes
	usedKnown bool
	last      lastListing
	snapshot  processSnapshot
	kills     uint64

	tenants *tenant.Set
	meters  map[share.ID]*meter
	granted []*meter // of the tenants that have a cap on this card
	active  []*meter // of those that each sample looks at
	// nextRead and nextHeartbeat go round granted.
	nextRead, nextHeartbeat int
	reader                  pages.Reader
	costs                   contextCosts
	publishedCost           share.Bytes

	lending lending

	inspected            time.Time
	layout               *mig.Layout
	layoutErr            error
	muchUnlisted, hidden lasting
}

// New gives a watcher, which does nothing until Run.
func New(card *gpu.Card, options Options) *Watcher {
	w := &Watcher{
		Card:    card,
		options: options,
		wake:    make(chan struct{}, 1),
		view:    View{Err: card.Err, WatchedSince: time.Now(), ContextCost: pages.DefaultContextCost},
		meters:  map[share.ID]*meter{},
		costs:   contextCosts{typical: pages.DefaultContextCost},
	}
	w.snapshot = processSnapshot{members: map[int]*member{}, touch: w.touch}
	return w
}

// Notify has the watcher look at its tenants again. With none, it sleeps until then.
func (w *Watcher) Notify() {
	retry.Wake(w.wake)
}

// Run watches until ctx ends and NVML has answered.
func (w *Watcher) Run(ctx context.Context, park Park) {
	w.park = park
	if w.Card.Err != nil {
		w.reportOfCard(client.EventUnhealthy, fmt.Sprintf("%v takes no shares, and is not watched: %v. "+
			"Look for Xid errors in `dmesg`, and restart the daemon once `nvidia-smi` shows the card", w.Card, w.Card.Err))
		return
	}
	if w.unable = w.snapshot.open(); w.unable == nil {
		defer w.snapshot.close()
	}
	w.lister, w.inspector = w.Card.NewLister(), w.Card.NewInspector()
	defer w.inspector.Close()
	hung := time.AfterFunc(gpu.Timeout, func() { w.setHealth(gpu.ErrHung) })
	defer hung.Stop()
	for ctx.Err() == nil {
		hung.Reset(gpu.Timeout)
		asked := w.takeAsked()
		err := w.sample(asked != nil)
		if err == nil {
			err = w.inspect(asked != nil)
		}
		if asked != nil && err == nil {
			w.renewView()
		}
		hung.Stop()
		w.setHealth(err)
		if asked != nil {
			close(asked)
		}

		// Every card is watched while the node has any share, since its tenant
		// may turn up on one that it was not granted.
		var tick <-chan time.Time
		if len(w.options.Tenants().All()) > 0 || err == nil && (w.muchUnlisted.undecided() || w.hidden.undecided()) {
			pause := untilNextPeriod()
			if w.lending.asking && err == nil {
				pause = min(pause, askingPeriod)
			}
			tick = time.After(pause)
		}
		select {
		case <-tick:
		case <-w.wake:
			// Anyone may ask for the status, and must not keep the driver's lock taken that way.
			time.Sleep(min(2*w.last.end.Sub(w.last.start)-time.Since(w.last.end), untilNextPeriod()))
		case <-ctx.Done():
		}
	}
}

var epoch = time.Now()

// untilNextPeriod keeps all cards in step, so that the process wakes once for all.
func untilNextPeriod() time.Duration {
	return period - time.Since(epoch)%period
}
