package pace

import (
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// readCost is how long a usage page is left alone for each byte that was read of
	// it. A tenant that claims thousands of slots thus blurs only its own figures.
	readCost = 30 * time.Nanosecond
	// sleeperReads is how many sleeping tenants' pages a round reads, in turn. That
	// finds one that has started work with no word, as the first release's library does.
	sleeperReads = 8
)

// followed is a throttled tenant, as the pacer's goroutine knows it. One that has been idle for
// a while is asleep: its gate is open, it is in no round, and it costs nothing until it wakes.
type followed struct {
	contender
	*tenant.Tenant
	awake bool

	lastRead, nextRead time.Time
	// notifies is set while its library is asked to tell when it starts work.
	notifies, watched bool
	watch             pages.Watch
}

// roster is the tenants that a pacer follows.
type roster struct {
	notifier *pages.Notifier
	report   func(client.Event)
	reader   pages.Reader
	all      []*followed
	byID     map[share.ID]*followed
	byWatch  map[pages.Watch]*followed
	next     int // in all: whose page is read next, if it sleeps
	warned   bool
	awake    []*followed
}

// follow takes on the tenants that are throttled now. Those that were before keep their accounts.
func (r *roster) follow(grants []grant) {
	before := r.byID
	r.all, r.byID = nil, make(map[share.ID]*followed, len(grants))
	for _, g := range grants {
		f := before[g.Share.ID]
		if delete(before, g.Share.ID); f == nil {
			f = &followed{contender: contender{id: g.Share.ID}}
			for gpu, index := range g.indexes {
				if index >= 0 {
					f.parts = append(f.parts, &part{card: index, gpu: gpu})
				}
			}
		}
		if f.Tenant = g.Tenant; f.terms != g.terms {
			f.terms = g.terms
			r.wake(f)
		}
		r.all, r.byID[f.id] = append(r.all, f), f
	}
	for _, f := range before {
		for _, part := range f.parts {
			f.Pages.SetGate(part.gpu, pages.Gate{})
		}
		r.notifier.Forget(f.watch)
		delete(r.byWatch, f.watch)
	}
	r.awake = slices.DeleteFunc(r.awake, func(f *followed) bool { return before[f.id] != nil })
}

func (r *roster) wake(f *followed) {
	if f != nil && !f.awake {
		f.awake, f.account, r.awake = true, newAccount, append(r.awake, f)
	}
}

// renew reads a tenant's reports, unless it is too soon, and tells whether they changed.
func (r *roster) renew(f *followed, now time.Time) (changed bool) {
	if now.Before(f.nextRead) || f.Pages.Lost() {
		return false
	}
	reports, size := r.reader.Progress(f.Pages)
	for _, part := range f.parts {
		changed = changed || !slices.Equal(part.reports, reports[part.gpu])
		part.reports = reports[part.gpu]
	}
	f.nextRead = now.Add(time.Duration(size) * readCost)
	return changed
}

// read gives the tenants that are awake, with their latest reports.
func (r *roster) read(now time.Time, dt time.Duration, touched []pages.Watch) (awake []*contender) {
	for _, watch := range touched {
		r.wake(r.byWatch[watch])
	}
	for range min(sleeperReads, len(r.all)) {
		r.next = (r.next + 1) % len(r.all)
		if f := r.all[r.next]; !f.awake && r.renew(f, now) {
			r.wake(f)
		}
	}
	for _, f := range r.awake {
		r.renew(f, now)
		f.slept, f.lastRead = min(max(now.Sub(f.lastRead)-dt, 0), maxDebt), now
		awake = append(awake, &f.contender)
	}
	return awake
}

// setGates carries out a round, and lets those sleep that have settled.
func (r *roster) setGates() {
	r.awake = slices.DeleteFunc(r.awake, func(f *followed) bool {
		// It sleeps only after a round in which it would have told of new work.
		f.awake = !f.settled || !f.notifies
		if f.notifies = f.settled || f.outranks() && f.idleFor > 0; f.notifies && !f.watched {
			r.watch(f)
		}
		for _, part := range f.parts {
			f.Pages.SetGate(part.gpu, pages.Gate{Closed: f.closed && f.awake, Passes: part.passes, QueueTime: f.queueTime(), Notify: f.notifies})
		}
		return !f.awake
	})
}

func (r *roster) watch(f *followed) {
	var err error
	f.watched = true
	if f.watch, err = r.notifier.Watch(f.Pages); f.watch != 0 {
		r.byWatch[f.watch] = f
	} else if err != nil && !r.warned {
		r.warned = true
		r.report(client.Event{
			Kind: client.EventWarning, Share: f.id, Owner: f.Share.Owner,
			Message: fmt.Sprintf("throttling and priority act late for %v, as its page cannot be watched: %v", f.Share.Owner, err),
		})
	}
}
