package watchdog

import (
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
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

	// bookingTime is how long an auto share has to book what no hook saw, while that is in nobody's way.
	bookingTime = 1500 * time.Millisecond

	tellTimeout = 5 * time.Millisecond
	reportEvery = time.Minute
)

// enforce stops what is past its cap. The figures are NVML's alone. A usage page
// can earn its tenant the allowance, and no more.
func (w *Watcher) enforce() error {
	now := time.Now()
	var over []*meter
	for _, m := range w.active {
		if m.gpu >= 0 && m.tenant.Share.Partitioned() {
			continue
		}
		w.chaseForks(m, now)
		u := m.usage()
		if m.overrun.observe(u, now); u.memory <= u.limit {
			continue
		}
		around := w.neighbours()
		if m.gpu >= 0 && m.tenant.Share.Auto && !m.tenant.OffCards() && !around.short && now.Sub(m.overrun.since) < bookingTime {
			continue
		}
		if kill, _ := m.overrun.judge(u, around); !kill {
			w.tolerate(m, u, now)
		} else if now.After(m.quietUntil) {
			over = append(over, m)
		}
	}
	if len(over) == 0 {
		return nil
	}
	samples, err := w.confirm()
	if err != nil {
		return err
	}
	w.follow(w.options.Tenants(), now) // a cap may have grown meanwhile
	for _, m := range over {
		if m.active {
			w.stop(m, samples)
		}
	}
	return nil
}

// confirm gives the last listing, and a few more.
func (w *Watcher) confirm() ([]map[int]share.Bytes, error) {
	w.last.settled = false
	samples := []map[int]share.Bytes{w.last.byPID}
	for start := w.last.start; len(samples) <= confirmations; {
		time.Sleep(confirmAfter - time.Since(start))
		start = time.Now()
		listing, err := w.lister.InUse(nil)
		if err != nil {
			return nil, err
		}
		samples = append(samples, listing.ByPID())
	}
	return samples, nil
}

func (w *Watcher) neighbours() neighbours {
	var promised share.Bytes // and not yet taken
	for _, other := range w.granted {
		// What it has borrowed can be taken back.
		promised += other.guarantee - min(other.usage().memory, other.limit)
	}
	free := w.Card.Total - w.Card.Reserved - w.snapshot.unlisted
	for _, p := range w.snapshot.members {
		if p.live() || p.overdue {
			free -= p.memory
		}
	}
	return neighbours{short: promised > max(free, 0), hostMemory: !w.usedKnown}
}

// tolerate says that a tenant is within its allowance, at most once in reportEvery.
func (w *Watcher) tolerate(m *meter, u usage, now time.Time) {
	if m.tolerated.IsZero() || m.tolerated.Before(m.overrun.since) && now.Sub(m.tolerated) > reportEvery {
		m.tolerated = now
		event := w.event(m, client.EventOverrun, u.memory)
		event.Message = w.cause(m, "holds", u.memory) + ", in memory that no call could refuse, such as lazily loaded code. " +
			"Its allocations are refused until it fits, and it may be killed if it grows or another share needs the room. Ask for more memory"
		w.options.Report(event)
	}
}

// stillIn checks again that a process is the tenant's, and is not on its way out.
func (w *Watcher) stillIn(m *meter, p *member) bool {
	// A process can be moved to another cgroup, but stays an exec's descendant for life.
	if !m.tenant.Share.Owner.Kind.OnHost() {
		if id := w.tenants.Of(p.id.PID); p.process.Alive() && id != p.share {
			p.share = id
			w.touch(id)
		}
	}
	p.exiting = p.process.Exiting()
	return p.share == m.tenant.Share.ID && !p.exiting
}

// stop judges a tenant again by each process's least figure, and kills until it fits.
func (w *Watcher) stop(m *meter, samples []map[int]share.Bytes) {
	u := usage{limit: m.limit}
	var suspects []suspect
	for _, p := range m.members {
		if !p.live() || !w.stillIn(m, p) {
			continue
		}
		s := suspect{pid: p.id.PID, memory: p.memory, unseen: p.memory}
		for _, sample := range samples {
			s.memory = min(s.memory, sample[s.pid])
		}
		if p.measured {
			s.unseen = p.unseen
		}
		suspects = append(suspects, s)
		u.add(p, s.memory)
	}
	kill, why := m.overrun.judge(u, w.neighbours())
	if !kill {
		return
	}
	w.logSamples(m, suspects, samples)
	for _, victim := range victims(m.limit, suspects) {
		cause := w.cause(m, "held", u.memory) + why
		if !w.snapshot.members[victim.pid].hasSlot && m.gpu >= 0 && !m.tenant.NoLibrary && !m.pages.Lost() {
			cause += ". The process went around the intercept library, which would have refused it the memory"
		}
		w.killVictim(m, victim, u.memory, cause)
	}
}

// killVictim kills a process, and notes the forks that may keep its memory.
func (w *Watcher) killVictim(m *meter, victim suspect, use share.Bytes, cause string) {
	p := w.snapshot.members[victim.pid]
	forks := proc.Forks(victim.pid) // once it is dead, they have another parent
	if w.kill(m, p.process, victim.memory, use, cause) {
		p.exiting, p.forks = true, forks
	}
}

func (w *Watcher) logSamples(m *meter, suspects []suspect, samples []map[int]share.Bytes) {
	for i := 0; w.options.Log != nil && i < len(samples); i++ {
		for _, s := range suspects {
			w.options.Log.WithFields(logrus.Fields{
				"gpu": w.Card.Index, "share": m.tenant.Share.ID, "cap": m.limit.String(), "sample": i + 1, "pid": s.pid,
				"memory": samples[i][s.pid].String(), "unseen": s.unseen.String(), "library": w.snapshot.members[s.pid].hasSlot,
			}).Debug("a process of a share that is past its cap")
		}
	}
}

func (w *Watcher) cause(m *meter, verb string, use share.Bytes) string {
	s := &m.tenant.Share
	cause := fmt.Sprintf("%v (share %s) %s %v on %v", s.Owner, s.ID, verb, use, w.Card)
	if m.gpu >= 0 && m.tenant.OffCards() {
		return cause + " while it was parked"
	}
	if m.gpu >= 0 && s.Auto {
		return fmt.Sprintf("%s, past the %v that the card and its user's quota had room for", cause, m.limit)
	}
	if m.limit == 0 {
		return cause + ", which it was not granted"
	}
	if m.limit > m.guarantee {
		return fmt.Sprintf("%s, past its memory-limit of %v", cause, m.limit)
	}
	return fmt.Sprintf("%s, past its cap of %v", cause, m.limit)
}

func (w *Watcher) event(m *meter, kind client.EventKind, use share.Bytes) client.Event {
	return client.Event{Kind: kind, Share: m.tenant.Share.ID, Owner: m.tenant.Share.Owner, GPU: w.Card.UUID, Use: use, Cap: m.limit}
}

// kill ends a process that holds memory of a tenant's use, and says why. It reports whether it did.
func (w *Watcher) kill(m *meter, p *proc.Process, memory, use share.Bytes, cause string) bool {
	s := &m.tenant.Share
	binding, inContainer := m.tenant.BindingOf(p.PID)
	event := w.event(m, client.EventKill, use)
	event.Container, event.Process = binding.Container, client.Process{PID: p.PID, Command: p.Command, Memory: memory}
	who := fmt.Sprintf("pid %d (%q, %v)", p.PID, p.Command, memory)
	if s.OnOverrun == share.KillContainer && inContainer {
		who += " and the rest of its container"
	} else if s.OnOverrun == share.KillContainer {
		who += " and the rest of its command"
	}
	if w.options.ReportOnly {
		w.spare(m, event, fmt.Sprintf("would have killed %s: %s", who, cause))
		return false
	}
	// Signal 0 asks whether we may, so that the record is true and yet is
	// there before anyone can see the death.
	if err := p.Signal(0); err != nil && !errors.Is(err, proc.ErrGone) {
		w.spare(m, event, fmt.Sprintf("could not kill %s (%v): %s", who, err, cause))
		return false
	}
	fix := "Ask for more memory, or use less"
	switch {
	case m.gpu < 0:
		fix = "Use the GPUs that it was given, or ask for that one"
	case m.tenant.OffCards():
		fix = "Run such a program without park-after"
	case w.last.listing.NotOnlyCompute()[p.PID]:
		fix = "It uses graphics, where OpenGL's memory and what the driver takes for Vulkan by itself can be neither refused nor given back. " + fix
	}
	event.Message = fmt.Sprintf("killed %s: %s. %s", who, cause, fix)
	w.options.Report(event)
	m.kills++
	w.kills++
	if s.Owner.Kind != share.KindExec { // an exec prints its share's events itself
		p.Tell("gpu-shared: "+event.Message, tellTimeout)
	}
	if binding.TerminationLog != "" {
		proc.AppendLine(binding.TerminationLog, "GPUMemoryKill: "+event.Message, tellTimeout)
	}
	if s.OnOverrun == share.KillContainer {
		w.killAround(m, binding)
	}
	_ = p.Signal(unix.SIGKILL) // it can only have ended by itself
	return true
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
	if binding.Cgroup.Dir != "" {
		inside = func(pid int) bool {
			dir, err := proc.CgroupDir(pid)
			return err == nil && binding.Cgroup.Covers(dir)
		}
	}
	// At once, before it can see the victim's death and exit as if all were well.
	binding.Init.Signal(unix.SIGKILL)
	go func() {
		const rounds = 100 // more than one, as they may be forking
		for i := 0; i < rounds && proc.SignalAll(unix.SIGKILL, inside) > 0; i++ {
			time.Sleep(period)
		}
	}()
}
