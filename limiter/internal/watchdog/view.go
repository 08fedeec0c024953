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
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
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
	// Blind says why the processes that use the card are not known, which Err implies.
	// Only Used is sure to be right then.
	Blind error
	// WatchedSince is when the watcher started, or the card's last problem ended.
	WatchedSince time.Time
	Used         share.Bytes
	// Unlisted is the used memory that NVML gives to no process, or 0 if it is next to none.
	Unlisted share.Bytes
	// Returning is the memory that the driver still holds for processes that have
	// ended, by their share. The key is "" for those that had none.
	Returning map[share.ID]share.Bytes
	// MIG is nil for a card that cannot be partitioned.
	MIG *mig.Layout
	// ContextCost is what a context is expected to cost.
	ContextCost share.Bytes
	Kills       uint64
	// Shares leaves out those that have never used the card.
	Shares map[share.ID]client.Use
	// Allocated is what NVML lists for each share's live processes, so it leaves out managed memory.
	Allocated map[share.ID]share.Bytes
	// Bypassed has the shares with a process that uses the card without the library.
	Bypassed map[share.ID]bool
	// Drawing has those with a process that uses it through Vulkan, OpenGL or MPS.
	Drawing map[share.ID]bool
	// Members has the live processes of the shares that may be parked.
	Members   map[share.ID][]Member
	Outsiders []client.Process
	// Identities has those of the Outsiders that still run, by pid.
	Identities map[int]Identity
}

// Member is a process of a tenant.
type Member struct {
	proc.ID
	Memory share.Bytes
	// OnlyCompute is false if it also draws, or is a client of MPS.
	OnlyCompute bool
}

// Identity is who a process is.
type Identity struct {
	proc.ID
	UID int
}

// View gives what was seen at the last Sample, with the card's health now.
func (w *Watcher) View() View {
	w.mu.Lock()
	defer w.mu.Unlock()
	view := w.view
	view.Blind = cmp.Or(view.Blind, view.Err)
	return view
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
	ctx, cancel := context.WithTimeout(ctx, gpu.Timeout+2*period)
	defer cancel()
	for _, done := range pending {
		select {
		case <-done:
		case <-ctx.Done():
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
	w.Notify()
	return w.asked
}

func (w *Watcher) takeAsked() chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	asked := w.asked
	w.asked = nil
	return asked
}

// renewView puts each byte of the card in one of Shares, Returning, Outsiders and Unlisted.
func (w *Watcher) renewView() {
	view := View{
		Used: w.used, MIG: w.layout, ContextCost: w.costs.typical, Kills: w.kills,
		Shares: map[share.ID]client.Use{}, Returning: map[share.ID]share.Bytes{},
		Allocated: map[share.ID]share.Bytes{}, Bypassed: map[share.ID]bool{}, Drawing: map[share.ID]bool{}, Identities: map[int]Identity{},
		Members: map[share.ID][]Member{},
	}
	if w.unable == nil && w.last.blind == nil {
		w.describeShares(&view)
		w.describeRest(&view)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	view.Err, view.Withheld, view.Exclusive, view.Blind = w.view.Err, w.view.Withheld, w.view.Exclusive, w.view.Blind
	view.WatchedSince = w.view.WatchedSince
	w.view = view
}

func (w *Watcher) describeShares(view *View) {
	others := w.last.listing.NotOnlyCompute()
	for id, m := range w.meters {
		// A process leaves its cgroup early in its exit, and ends only when the driver has
		// done. That matters once all of a tenant's have, so one that runs ends the search.
		for _, p := range m.members {
			if p.live() {
				if p.exiting = p.process.Exiting(); !p.exiting {
					break
				}
				w.touch(id)
			}
		}
		use := client.Use{Memory: m.usage().memory + m.managed, Peak: m.peak, Kills: m.kills}
		for _, p := range m.members {
			if !p.live() {
				continue
			}
			use.Processes++
			view.Allocated[id] += p.memory
			view.Bypassed[id] = view.Bypassed[id] || p.slot < 0 && m.gpu >= 0 && !m.pages.Lost()
			other := p.hasVulkan || others[p.id.PID]
			if other {
				view.Drawing[id] = true
			}
			if m.tenant.Share.ParkAfterSeconds != 0 {
				view.Members[id] = append(view.Members[id], Member{p.id, p.memory, !other})
			}
		}
		if use != (client.Use{}) {
			view.Shares[id] = use
		}
	}
}

func (w *Watcher) describeRest(view *View) {
	for pid, p := range w.snapshot.members {
		switch inShare := w.tenants.Get(p.share) != nil; {
		case p.live() && inShare:
		case p.live():
			view.Outsiders = append(view.Outsiders, client.Process{PID: pid, Command: p.process.Command, Memory: p.memory})
			if uid, known := p.process.UID(); known {
				view.Identities[pid] = Identity{p.id, uid}
			}
		case p.overdue && !inShare:
			view.Outsiders = append(view.Outsiders, client.Process{PID: pid, Memory: p.memory})
		default:
			view.Returning[p.share] += p.memory
		}
	}
	slices.SortFunc(view.Outsiders, func(a, b client.Process) int { return cmp.Compare(a.PID, b.PID) })
	for _, p := range w.snapshot.vanished {
		view.Returning[p.share] += p.memory
	}
	if w.snapshot.unlisted >= minUnlisted {
		view.Unlisted = w.snapshot.unlisted
	}
}
