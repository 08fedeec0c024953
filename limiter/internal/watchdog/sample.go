package watchdog

import (
	"errors"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// slowTick is the longest time between two listings. It finds a free and an
	// allocation that cancel out, where no usage page shows either.
	slowTick = 5 * time.Second
	// The lists that were empty are read again when the others do not explain the
	// card's used memory, and else this often: while it moves, and at rest.
	allListsMoving = time.Second
	allListsAtRest = time.Minute

	// activeTime is how long a tenant's page is read at each sample after it last changed.
	activeTime = time.Second
	// idleReads is how many of the other tenants' pages a sample reads, in turn.
	idleReads = 2
	// A library takes the daemon for gone after six periods with no heartbeat. Up to
	// minHeartbeats idle tenants get one at each sample, and more get one at every third.
	minHeartbeats = 64
)

// lastListing is the latest listing of a card's processes.
type lastListing struct {
	reading
	used share.Bytes
	// settled means that it stays true for as long as used does.
	settled bool
	// blind is why it failed, if it will go on failing.
	blind      error
	start, end time.Time

	allAt  time.Time   // when every list was last read
	allGap share.Bytes // the gap then
}

// sample reads the card's used memory, lists its processes if anything may have
// changed, and tells the tenants' libraries. asked means that a caller waits for a view.
func (w *Watcher) sample(asked bool) (err error) {
	now := time.Now()
	w.follow(w.options.Tenants(), now)
	defer func() {
		if err == nil {
			w.lend(time.Now())
		}
	}()
	if w.used, w.usedKnown, err = w.Card.Used(); err != nil || w.unable != nil {
		return err
	}
	moved := !w.last.settled || w.used != w.last.used
	if w.last.blind == nil {
		died, wrote := w.snapshot.takeDeaths(now), w.readPages(now, asked)
		moved = moved || died || wrote
	}
	// Cards fall out of step, so that a slow tick holds up few others.
	if moved || now.Sub(w.last.end) > slowTick+time.Duration(w.Card.Index)*period {
		var again bool
		if again, err = w.measure(moved); again && err == nil {
			_, err = w.measure(moved) // a process is waiting to hear what its context cost
		}
	} else if w.snapshot.aging && w.last.blind == nil {
		w.regroup(now)
		for _, m := range w.active {
			m.group()
		}
	}
	if err != nil || w.last.blind != nil {
		return err
	}
	w.publish()
	err = w.enforce()
	w.retire(now)
	return err
}

// readPages reads the usage pages that may have changed, and reports whether one has.
func (w *Watcher) readPages(now time.Time, asked bool) (changed bool) {
	read := func(m *meter) {
		if m.read(&w.reader) {
			w.activate(m, now)
			changed = true
		}
	}
	for _, m := range w.active {
		read(m)
	}
	for range min(idleReads, len(w.granted)) {
		if w.nextRead = (w.nextRead + 1) % len(w.granted); !w.granted[w.nextRead].active {
			read(w.granted[w.nextRead])
		}
	}
	for i := 0; asked && i < len(w.granted); i++ {
		if m := w.granted[i]; !m.active && len(m.members) > 0 {
			read(m) // managed memory shows nowhere else
		}
	}
	return changed
}

// measure lists the processes between two readings of the usage pages. It
// reports whether a second call would measure a context that this one could not.
func (w *Watcher) measure(moved bool) (again bool, err error) {
	if err := w.list(moved); err != nil || w.last.blind != nil {
		return false, err
	}
	// A process that NVML lists was granted its share before it started, but
	// perhaps after this sample did.
	now := time.Now()
	w.follow(w.options.Tenants(), now)
	w.regroup(now)
	for _, m := range w.active {
		if m.read(&w.reader) {
			w.last.settled, m.changed, again = false, now, again || m.restamped()
		}
	}
	for _, m := range w.active {
		m.reckon(&w.costs)
	}
	return again, nil
}

// list renews w.last.
func (w *Watcher) list(moved bool) error {
	last, allEvery := &w.last, allListsAtRest
	if moved {
		allEvery = allListsMoving
	}
	last.settled, last.start = false, time.Now()
	listing, err := w.read(w.lister.InUse, nil)
	if err == nil && (last.allGap < last.minGap || last.allGap > last.maxGap || last.start.Sub(last.allAt) > allEvery) {
		listing, err = w.read(w.lister.Rest, listing)
		last.allAt, last.allGap = last.start, last.minGap
	}
	last.end, last.used = time.Now(), w.used

	var blind gpu.BlindError
	if errors.As(err, &blind) {
		last.blind, last.settled = blind, true
		return nil
	}
	if err == nil && len(listing) > 0 { // an empty list does not show that NVML would give figures
		last.blind = nil
	}
	last.settled = err == nil && w.usedKnown && last.minGap == last.maxGap
	return err
}

// read adds some of NVML's lists to a listing, and sets it against the used memory before and after.
func (w *Watcher) read(lists func(gpu.Listing) (gpu.Listing, error), listing gpu.Listing) (gpu.Listing, error) {
	listing, err := lists(listing)
	if err != nil {
		return nil, err
	}
	after, known, err := w.Card.Used()
	if err != nil {
		return nil, err
	}
	r := reading{listing: listing, byPID: listing.ByPID()}
	if known {
		r.minGap, r.maxGap = min(w.used, after), max(w.used, after)
		for _, memory := range r.byPID {
			r.minGap, r.maxGap = r.minGap-memory, r.maxGap-memory
		}
	}
	w.last.reading = r
	return listing, nil
}

// regroup takes in the last listing, and gives each active meter its tenant's processes.
func (w *Watcher) regroup(now time.Time) {
	w.snapshot.update(w.last.reading, w.tenants, now)
	for _, m := range w.active {
		m.members = m.members[:0]
	}
	for p := range w.snapshot.all {
		if m := w.meters[p.share]; m != nil && m.active {
			m.members = append(m.members, p)
		}
	}
}

// publish tells the active tenants what was measured, and the others that nothing has changed.
func (w *Watcher) publish() {
	all := w.active
	if w.costs.typical != w.publishedCost {
		all, w.publishedCost = w.granted, w.costs.typical
	}
	for _, m := range all {
		m.publish(&w.costs)
	}
	for range min(max(minHeartbeats, (len(w.granted)+2)/3), len(w.granted)) {
		w.nextHeartbeat = (w.nextHeartbeat + 1) % len(w.granted)
		if m := w.granted[w.nextHeartbeat]; !m.active {
			m.pages.Heartbeat(m.gpu)
		}
	}
}

// activate has each sample read a tenant's page and check its cap, for a while.
func (w *Watcher) activate(m *meter, now time.Time) {
	if m.changed = now; !m.active {
		m.active, w.active = true, append(w.active, m)
	}
}

// touch activates the meter of a share, if there is such a share.
func (w *Watcher) touch(id share.ID) {
	if m := w.meterOf(id); m != nil {
		w.activate(m, time.Now())
	}
}

// retire leaves out of later samples the tenants that have come to rest.
func (w *Watcher) retire(now time.Time) {
	w.active = slices.DeleteFunc(w.active, func(m *meter) bool {
		m.active = now.Sub(m.changed) < activeTime || m.unsettled()
		return !m.active
	})
}

// follow keeps a meter for each tenant of the card.
func (w *Watcher) follow(tenants *tenant.Set, now time.Time) {
	if tenants == w.tenants {
		return
	}
	before := w.tenants
	w.tenants, w.granted, w.lending.on = tenants, w.granted[:0], true
	for id, m := range w.meters {
		switch t := tenants.Get(id); {
		case t == nil:
			m.active = false
			delete(w.meters, id)
		case t != m.tenant:
			w.last.settled = w.last.settled && t.State == m.tenant.State // what has woken is to be measured
			m.follow(t, w.Card.UUID)
			w.activate(m, now)
		}
	}
	w.active = slices.DeleteFunc(w.active, func(m *meter) bool { return !m.active })
	for _, t := range tenants.On(w.Card.UUID) {
		if !t.OffCards() {
			w.granted = append(w.granted, w.meterOf(t.Share.ID))
		}
		if t.NoLibrary && t.Bound() && before != nil && before.Get(t.Share.ID) != t {
			w.snapshot.reclaim(tenants)
			w.last.settled = false
		}
	}
}

// meterOf gives nil if there is no such share.
func (w *Watcher) meterOf(id share.ID) *meter {
	m := w.meters[id]
	if m == nil {
		if t := w.tenants.Get(id); t != nil {
			m = &meter{}
			m.follow(t, w.Card.UUID)
			m.publish(&w.costs)
			w.meters[id] = m
		}
	}
	return m
}
