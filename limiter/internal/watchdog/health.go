package watchdog

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	inspectEvery = 2 * time.Second
	// Even an idle card uses a few MiB that no process holds. Below minUnlisted they
	// count as nothing, or a request for the whole card would never fit.
	minUnlisted   = 64 * share.MiB
	largeUnlisted = share.GiB
)

// lasting tells a state that goes on from one that a process causes while it starts or ends.
type lasting struct {
	since time.Time // zero while the state does not hold
	long  bool
}

// observe reports whether the state has just begun to count as lasting.
func (l *lasting) observe(holds bool, now time.Time) (begun bool) {
	if !holds {
		*l = lasting{}
		return false
	}
	l.since = cmp.Or(l.since, now)
	begun = !l.long && now.Sub(l.since) >= returnTime
	l.long = l.long || begun
	return begun
}

func (l *lasting) undecided() bool {
	return !l.since.IsZero() && !l.long
}

// inspect finds out whether the card is fit for new shares, and whether its tenants can be watched.
func (w *Watcher) inspect(asked bool) error {
	now := time.Now()
	if asked || now.Sub(w.inspected) > inspectEvery {
		condition, err := w.inspector.Inspect()
		if err != nil {
			return err
		}
		if asked || w.layoutErr != nil {
			w.readLayout()
		}
		w.inspected = now
		w.setCondition(cmp.Or(condition.Withheld, w.layoutErr), condition.Exclusive)
	}

	blind := cmp.Or(w.unable, w.last.blind)
	if w.muchUnlisted.observe(blind == nil && w.snapshot.unlisted >= largeUnlisted, now) {
		w.reportOfCard(client.EventUnlisted, fmt.Sprintf("%v of %v is used by no process that NVML lists, and is not given to new shares. "+
			"A process in another pid namespace may hold it: run `nvidia-smi` on the host", w.snapshot.unlisted, w.Card))
	}
	if w.hidden.observe(blind == nil && w.processesHidden(), now); w.hidden.long {
		blind = gpu.BlindError("its memory is in use, but NVML lists no process that gpu-shared can find, as happens outside the host's pid namespace")
	}
	w.setBlind(blind)
	return nil
}

// readLayout keeps the last layout where NVML gives none, as its partitions may still exist.
func (w *Watcher) readLayout() {
	layout, err := w.Card.Layout()
	if w.layoutErr = nil; err != nil {
		w.layoutErr = fmt.Errorf("%w; check `nvidia-smi mig -i %d -lgip`", err, w.Card.Index)
		return
	}
	w.layout = layout
}

// processesHidden reports whether the card is in use, by none that we can find.
func (w *Watcher) processesHidden() bool {
	ownerless := w.snapshot.unlisted
	for p := range w.snapshot.all {
		if p.id.PID != 0 {
			return false
		}
		ownerless += p.memory
	}
	return w.snapshot.unlisted >= largeUnlisted || ownerless >= minUnlisted && slices.ContainsFunc(w.granted, (*meter).neverListed)
}

func (w *Watcher) setCondition(withheld error, exclusive bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reportChange(w.view.Withheld, withheld,
		client.EventUnhealthy, "%v takes no new shares: %v", client.EventHealthy, "%v takes new shares again")
	w.view.Withheld, w.view.Exclusive = withheld, exclusive
}

func (w *Watcher) setBlind(blind error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reportChange(w.view.Blind, blind,
		client.EventUnwatched, "the watchdog cannot see who uses %v, so it stops no program that goes around the intercept library: %v",
		client.EventWatched, "the watchdog sees who uses %v again")
	w.view.Blind = blind
}

func (w *Watcher) setHealth(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reportChange(w.view.Err, err,
		client.EventUnhealthy, "%v takes no new shares, and its tenants are not watched: %v. Look for Xid errors in `dmesg`",
		client.EventHealthy, "%v answers again")
	w.view.Err = err
}

// reportChange makes one event when a problem begins, and one when it ends.
func (w *Watcher) reportChange(was, is error, begins client.EventKind, beginning string, ends client.EventKind, ending string) {
	switch {
	case was == nil && is != nil:
		w.reportOfCard(begins, fmt.Sprintf(beginning, w.Card, is))
	case was != nil && is == nil:
		w.view.WatchedSince = time.Now()
		w.reportOfCard(ends, fmt.Sprintf(ending, w.Card))
	}
}

func (w *Watcher) reportOfCard(kind client.EventKind, message string) {
	w.options.Report(client.Event{Kind: kind, GPU: w.Card.UUID, Message: message})
}
