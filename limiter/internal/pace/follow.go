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
	*tenant.Tenant
	terms
	gpu   int
	awake bool

	meter              meter
	reports            []pages.Progress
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
	round    round
}

// follow takes on the tenants that are throttled now. Those that were before keep their history.
func (r *roster) follow(tenants []*tenant.Tenant, uuid string) {
	before := r.byID
	r.all, r.byID = nil, make(map[share.ID]*followed, len(tenants))
	for i, terms := range termsOn(uuid, tenants) {
		t := tenants[i]
		f := before[t.Share.ID]
		if delete(before, t.Share.ID); f == nil {
			f = &followed{gpu: t.Share.Index(uuid)}
		}
		changed := f.Tenant == nil || f.terms != terms
		f.Tenant, f.terms = t, terms
		r.all, r.byID[t.Share.ID] = append(r.all, f), f
		if changed {
			r.wake(f)
		}
	}
	for _, f := range before {
		f.Pages.SetGate(f.gpu, false)
		f.Pages.SetNotify(f.gpu, false)
		r.notifier.Forget(f.watch)
		delete(r.byWatch, f.watch)
	}
	r.round.contenders = slices.DeleteFunc(r.round.contenders, func(c contender) bool { return r.byID[c.id] == nil })
}

func (r *roster) wake(f *followed) {
	if f != nil && !f.awake {
		f.awake = true
		r.round.contenders = append(r.round.contenders, contender{id: f.Share.ID, history: newcomer})
	}
}

// read renews a tenant's reports, unless it is too soon, and tells whether they changed.
func (r *roster) read(f *followed, now time.Time) bool {
	if now.Before(f.nextRead) {
		return false
	}
	old := f.reports
	reports, size := r.reader.Progress(nil, f.Pages, f.gpu)
	f.reports, f.nextRead = reports, now.Add(time.Duration(size)*readCost)
	return !slices.Equal(old, reports)
}

// step plays one round, and sets the gates. It gives the round before, with each tenant's activity.
func (r *roster) step(now time.Time, dt time.Duration, touched []pages.Watch) round {
	for _, watch := range touched {
		r.wake(r.byWatch[watch])
	}
	for range min(sleeperReads, len(r.all)) {
		r.next = (r.next + 1) % len(r.all)
		if f := r.all[r.next]; !f.awake && r.read(f, now) {
			r.wake(f)
		}
	}

	before := r.round
	meters, reports := make([]*meter, len(before.contenders)), make([][]pages.Progress, len(before.contenders))
	for i := range before.contenders {
		c := &before.contenders[i]
		f := r.byID[c.id]
		r.read(f, now)
		f.meter.slept, f.lastRead = min(max(now.Sub(f.lastRead)-dt, 0), maxDebt), now
		c.terms, meters[i], reports[i] = f.terms, &f.meter, f.reports
	}
	for i, did := range measure(meters, reports, dt) {
		before.contenders[i].activity = did
	}
	r.round = arbitrate(before, dt)

	r.round.contenders = slices.DeleteFunc(r.round.contenders, func(c contender) bool {
		f := r.byID[c.id]
		// It sleeps only after a round in which it would have told of new work.
		f.awake = !c.settled || !f.notifies
		f.Pages.SetGate(f.gpu, c.closed && f.awake)
		r.setNotify(f, c.settled || c.outranks && c.idleFor > 0)
		return !f.awake
	})
	return before
}

func (r *roster) setNotify(f *followed, notify bool) {
	if notify && !f.watched {
		var err error
		f.watched = true
		if f.watch, err = r.notifier.Watch(f.Pages); f.watch != 0 {
			r.byWatch[f.watch] = f
		} else if err != nil && !r.warned {
			r.warned = true
			r.report(client.Event{
				Kind: client.EventWarning, Share: f.Share.ID, Owner: f.Share.Owner,
				Message: fmt.Sprintf("throttling and priority act late for %v, as its page cannot be watched: %v", f.Share.Owner, err),
			})
		}
	}
	if notify != f.notifies {
		f.notifies = notify
		f.Pages.SetNotify(f.gpu, notify)
	}
}
