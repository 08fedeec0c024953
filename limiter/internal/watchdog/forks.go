package watchdog

import (
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The driver frees a process's memory when the last copy of its descriptors is
// closed, and the children that it forked have copies.
const (
	// forkGrace is how long after a victim's end its forks are killed, if its memory is not back.
	forkGrace = time.Second
	// searchAfter is how long after any process's end we look for forks that we do not know of.
	searchAfter = 5 * time.Second
)

// chaseForks kills the processes that keep a dead one's memory on the card.
func (w *Watcher) chaseForks(m *meter, now time.Time) {
	use := m.usage().memory
	var oldest *member
	for _, p := range m.members {
		if p.process != nil || now.Sub(p.ended) < forkGrace {
			continue
		}
		use += p.memory
		w.killForks(m, p, p.forks, w.cause(m, "held", m.usage().memory+p.memory))
		p.forks = nil
		if now.Sub(p.ended) > searchAfter && (oldest == nil || p.id.Start < oldest.id.Start) {
			oldest = p
		}
	}
	if oldest == nil || use <= m.limit || now.Before(m.quietUntil) || now.Sub(m.searched) < searchAfter {
		return
	}
	m.searched = now
	if !w.killForks(m, oldest, w.possibleForks(oldest), w.cause(m, "held", use)) && now.Sub(m.tolerated) > reportEvery {
		m.tolerated = now
		event := w.event(m, client.EventOverrun, use)
		event.Message = fmt.Sprintf("%s: the driver has not taken back the memory of pid %d, which has ended. "+
			"`fuser -v /dev/nvidiactl` shows who may keep it", w.cause(m, "holds", use), oldest.id.PID)
		w.options.Report(event)
	}
}

// listed gives what the card holds for the tenant's processes, live or dead.
func (m *meter) listed() (sum share.Bytes) {
	for _, p := range m.members {
		sum += p.memory
	}
	return sum
}

// strands reports whether p has ended, and its forks may keep the tenant past its guarantee.
func (m *meter) strands(p *member) bool {
	return p.process == nil && !p.forkless && m.limit > m.guarantee && m.listed() > m.guarantee
}

// takeBackFromForks kills the forks that keep one dead process's loan on the card, and reports
// whether there were any. They go before any live borrower, as nobody can use that memory.
func (w *Watcher) takeBackFromForks(tenants []borrow.Tenant, now time.Time) bool {
	for _, m := range w.granted {
		for _, p := range m.members {
			if !m.strands(p) || now.Sub(p.ended) < forkGrace || now.Before(m.quietUntil) {
				continue
			}
			if w.killForks(m, p, w.possibleForks(p), w.loanCause(m, m.listed(), tenants)) {
				p.ended, p.overdue = now, false // its memory is expected back anew
				return true
			}
			p.forkless = true
		}
	}
	return false
}

// possibleForks gives the forked processes that are younger than a dead one, less
// the workers of those that live. Orphans pass to a container's first process, so its children stay in.
func (w *Watcher) possibleForks(dead *member) (forks []proc.ID) {
	for _, pid := range proc.PIDs() {
		stat, err := proc.ReadStat(pid)
		if err != nil || !stat.Forked || stat.Start < dead.id.Start {
			continue
		}
		if parent := w.snapshot.members[stat.Parent]; parent == nil || !parent.live() || parent.inner.PID == 1 {
			forks = append(forks, stat.ID)
		}
	}
	return forks
}

// killForks kills those of some processes that are the tenant's and have the
// driver open, but no memory of their own. It reports whether there were any.
func (w *Watcher) killForks(m *meter, dead *member, forks []proc.ID, why string) (some bool) {
	use := m.usage().memory + dead.memory
	cause := fmt.Sprintf("it inherited the driver's descriptors, which keep the memory of pid %d on the card after its end, so that %s", dead.id.PID, why)
	for _, id := range forks {
		p, err := id.Open()
		if err != nil {
			continue
		}
		if w.snapshot.members[id.PID] == nil && w.tenants.Of(id.PID) == m.tenant.Share.ID && p.MayHoldDriver() && !p.Exiting() {
			some = true
			w.kill(m, p, dead.memory, use, cause)
		}
		p.Close()
	}
	return some
}
