package watchdog

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// NVML's list is not taken at one instant: memory that one process frees and
	// another then takes can show in both. The least of several readings cannot.
	confirmations = 2
	confirmAfter  = 5 * time.Millisecond

	tellPatience = 5 * time.Millisecond
	reportEvery  = time.Minute
)

// enforce stops what is past its cap. It goes by NVML's figures alone.
func (w *Watcher) enforce() error {
	over := map[share.ID][]suspect{}
	for id, m := range w.meters {
		inPartition := m.gpu >= 0 && m.tenant.Share.Partitioned()
		if !inPartition && m.held > m.tenant.Share.Cap(w.Card.UUID) && time.Now().After(m.quietUntil) {
			over[id] = suspects(m)
		}
	}
	if len(over) == 0 {
		return nil
	}
	w.census.settled = false // what follows changes its members
	for range confirmations {
		time.Sleep(confirmAfter)
		listing, err := w.Card.Processes(nil)
		if err != nil {
			return err
		}
		held := listing.ByPID()
		for _, list := range over {
			for i, s := range list {
				list[i].held = min(s.held, held[s.pid])
			}
		}
	}
	w.follow(w.options.Tenants()) // a cap may have grown meanwhile
	for id, list := range over {
		if m := w.meters[id]; m != nil {
			w.stop(m, slices.DeleteFunc(list, func(s suspect) bool { return !w.stillHeldBy(m, s.pid) }))
		}
	}
	return nil
}

func suspects(m *meter) []suspect {
	var list []suspect
	for _, p := range m.members {
		if p.live() {
			s := suspect{pid: p.process.PID, held: p.held, unseen: p.held}
			if p.measured {
				s.unseen = p.unseen
			}
			list = append(list, s)
		}
	}
	return list
}

// stillHeldBy checks again what the census remembers of a process.
func (w *Watcher) stillHeldBy(m *meter, pid int) bool {
	p := w.census.members[pid]
	// A process can be moved to another cgroup, but stays an exec's descendant for life.
	if m.tenant.Share.Owner.Kind != share.KindExec {
		if id := w.tenants.Of(pid); p.process.Alive() {
			p.share = id
		}
	}
	p.leaving = p.process.Exiting()
	return p.share == m.tenant.Share.ID && !p.leaving
}

func (w *Watcher) stop(m *meter, suspects []suspect) {
	s := &m.tenant.Share
	limit, use := s.Cap(w.Card.UUID), total(suspects)
	cause := fmt.Sprintf("%v (share %s) held %v on %v, past its cap of %v", s.Owner, s.ID, use, w.Card, limit)
	fix := "Ask for more memory, or use less"
	if limit == 0 {
		cause = fmt.Sprintf("%v (share %s) held %v on %v, which it was not granted", s.Owner, s.ID, use, w.Card)
		fix = "Use the GPUs that it was given, or ask for that one"
	}

	for _, victim := range victims(limit, suspects) {
		p := w.census.members[victim.pid]
		binding, inContainer := m.tenant.BindingOf(victim.pid)
		event := client.Event{
			Kind: client.EventKill, Share: s.ID, Owner: s.Owner, Container: binding.Container, GPU: w.Card.UUID, Use: use, Cap: limit,
			Process: client.Process{PID: victim.pid, Command: p.process.Command, Memory: victim.held},
		}
		who := fmt.Sprintf("pid %d (%q, %v)", victim.pid, p.process.Command, victim.held)
		if s.OnOverrun == share.KillContainer && inContainer {
			who += " and the rest of its container"
		} else if s.OnOverrun == share.KillContainer {
			who += " and the rest of its command"
		}
		if w.options.ReportOnly {
			w.spare(m, event, fmt.Sprintf("would have killed %s: %s", who, cause))
			continue
		}
		// Signal 0 asks whether we may, so that the record is true and yet is
		// there before anyone can see the death.
		if err := p.process.Signal(0); err != nil && !errors.Is(err, proc.ErrGone) {
			w.spare(m, event, fmt.Sprintf("could not kill %s (%v): %s", who, err, cause))
			continue
		}
		event.Message = fmt.Sprintf("killed %s: %s. %s", who, cause, fix)
		w.options.Report(event)
		m.kills++
		w.kills++
		if inContainer { // an exec prints its share's events itself
			p.process.Tell("gpu-shared: "+event.Message, tellPatience)
		}
		if s.OnOverrun == share.KillContainer {
			w.killAround(m, binding)
		}
		_ = p.process.Signal(unix.SIGKILL) // it can only have ended by itself
		p.leaving = true
	}
}

// spare records an overrun that goes on, and leaves the tenant alone for a while.
func (w *Watcher) spare(m *meter, event client.Event, message string) {
	event.Kind, event.Message = client.EventOverrun, message
	w.options.Report(event)
	m.quietUntil = time.Now().Add(reportEvery)
}

// killAround ends the container that a victim is in, or all of an exec's
// processes. A pod's other containers go on.
func (w *Watcher) killAround(m *meter, binding ledger.Binding) {
	tenants, id := w.tenants, m.tenant.Share.ID
	inside := func(pid int) bool { return tenants.Of(pid) == id }
	if m.tenant.Share.Owner.Kind != share.KindExec {
		inside = func(pid int) bool {
			dir, err := proc.CgroupDir(pid)
			return err == nil && binding.Cgroup.Covers(dir)
		}
	}
	// At once, before it can see the victim's death and exit as if all were well.
	if first, err := binding.Init.Open(); err == nil {
		_ = first.Signal(unix.SIGKILL)
		first.Close()
	}
	go func() {
		const rounds = 100 // more than one, as they may be forking
		for i := 0; i < rounds && proc.SignalAll(unix.SIGKILL, inside) > 0; i++ {
			time.Sleep(period)
		}
	}()
}
