package watchdog

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// View is a card as its watcher last saw it when asked. Its maps and slices never change.
type View struct {
	// Err is why the card is unhealthy. The rest is then out of date.
	Err error
	// Withheld is why the card takes no new shares, though NVML answers and its tenants are watched.
	Withheld error
	// Exclusive means that the card's compute mode allows one context at a time.
	Exclusive bool
	// Blind says why nothing is known by process. Used is then all there is.
	Blind error
	Used  share.Bytes
	// Unlisted is the used memory that NVML gives to no process.
	Unlisted share.Bytes
	// Returning is the memory that the driver still holds for processes that have
	// ended, by their share. The key is "" for those that had none.
	Returning map[share.ID]share.Bytes
	// MIG is nil for a card that cannot be partitioned.
	MIG *mig.Layout
	// ContextCost is what a context is expected to cost.
	ContextCost share.Bytes
	Kills       uint64
	Shares      map[share.ID]client.Use
	Outsiders   []client.Process
}

// View gives what was seen at the last Refresh, with the card's health now.
func (w *Watcher) View() View {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.view
}

// Refresh is Sample with no context.
func Refresh(watchers ...*Watcher) {
	Sample(context.Background(), watchers...)
}

// Sample has each watcher renew its view. It waits for all but the hung, or until ctx ends.
func Sample(ctx context.Context, watchers ...*Watcher) {
	var pending []<-chan struct{}
	for _, w := range watchers {
		if done := w.ask(); done != nil {
			pending = append(pending, done)
		}
	}
	// A little longer than a watcher waits, so that a hung card is marked by then.
	late := time.After(gpu.Timeout + 2*period)
	for _, done := range pending {
		select {
		case <-done:
		case <-ctx.Done():
			return
		case <-late:
			return
		}
	}
}

func (w *Watcher) ask() <-chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Card.Err != nil || errors.Is(w.view.Err, gpu.ErrHung) {
		return nil
	}
	if w.asked == nil {
		w.asked = make(chan struct{})
	}
	w.Wake()
	return w.asked
}

func (w *Watcher) takeAsked() chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	asked := w.asked
	w.asked = nil
	return asked
}

func (w *Watcher) renewView(blind error) (err error) {
	view := View{
		Blind: blind, ContextCost: w.costs.typical, Kills: w.kills,
		Shares: map[share.ID]client.Use{}, Returning: map[share.ID]share.Bytes{},
	}
	if view.MIG, err = w.Card.Layout(); err != nil {
		return err
	}
	if view.Used, err = w.Card.Used(); err != nil {
		return err
	}
	if blind == nil {
		w.describe(&view)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	view.Err = w.view.Err
	w.view = view
	return nil
}

func (w *Watcher) describe(view *View) {
	for id, m := range w.meters {
		use := client.Use{Memory: m.held + m.managed, Peak: m.peak, Kills: m.kills}
		for _, p := range m.members {
			if p.live() {
				use.Processes++
			}
		}
		view.Shares[id] = use
	}
	unlisted := view.Used
	for pid, p := range w.census.members {
		unlisted -= p.held
		switch {
		case !p.live() && (!p.stranger || w.tenants.Get(p.share) != nil):
			view.Returning[p.share] += p.held
		case w.tenants.Get(p.share) != nil:
		case p.live():
			view.Outsiders = append(view.Outsiders, client.Process{PID: pid, Command: p.process.Command, Memory: p.held})
		case p.stranger:
			view.Outsiders = append(view.Outsiders, client.Process{PID: pid, Memory: p.held})
		}
	}
	if unlisted >= 64*share.MiB {
		view.Unlisted = unlisted
	}
	slices.SortFunc(view.Outsiders, func(a, b client.Process) int { return cmp.Compare(a.PID, b.PID) })
}
