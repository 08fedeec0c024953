package watchdog

import (
	"fmt"
	"os"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// returnTime is how long the driver usually goes on listing a process that has ended.
	returnTime = 3 * time.Second
	// MaxReturnTime is how long the memory of a process that has ended is expected back. After
	// that it has probably passed to a fork or an importer, and counts as that of no share.
	MaxReturnTime = 20 * time.Second
)

// member is a process that holds memory on a card.
type member struct {
	process *proc.Process // nil once it has ended, or if it could not be found
	id      proc.ID       // zero if it could not be found
	inner   proc.Inner
	share   share.ID
	memory  share.Bytes
	ended   time.Time
	sought  time.Time // when we last looked for a new owner of its pid

	// exiting is set for a process that has not ended yet, but is sure to.
	exiting bool
	// overdue is set for a pid that stays listed, but names no process that we can see.
	overdue bool
	// forks are those that it had when we killed it.
	forks []proc.ID
	// forkless is set once we have looked for forks that keep its memory, and found none.
	forkless bool

	slot      int // in the usage page, or -1 if it never had one
	hasSlot   bool
	hasVulkan bool
	unseen    share.Bytes
	managed   share.Bytes // as last read while lending
	measured  bool
}

func (m *member) live() bool {
	return m.process != nil && !m.exiting
}

// reading is what NVML said of a card in one sample.
type reading struct {
	listing gpu.Listing
	byPID   map[int]share.Bytes
	// The card's used memory less the sum of byPID lies between these. They differ
	// if it moved while the processes were listed, and are 0 if it is not known.
	minGap, maxGap share.Bytes
}

// processSnapshot remembers whose each listed process is, so that /proc is read
// once for a process and not once for each sample.
type processSnapshot struct {
	members map[int]*member
	// vanished are dead, and no longer listed, but the card's used memory has not fallen by theirs.
	vanished []*member
	// unlisted is the used memory that belongs to neither.
	unlisted share.Bytes
	// aging means that time alone can change what some process is taken for.
	aging bool

	deaths *proc.Deaths
	// touch is called with the share of each process whose state or memory changes.
	touch func(share.ID)
}

// open fails before Linux 5.3, where no process can be signalled safely.
func (s *processSnapshot) open() error {
	self, err := proc.Open(os.Getpid())
	if err == nil {
		self.Close()
		s.deaths, err = proc.NewDeaths()
	}
	if err != nil {
		return gpu.BlindError(fmt.Sprintf("following processes needs Linux 5.3, and a seccomp profile that allows pidfd_open (%v)", err))
	}
	return nil
}

// takeDeaths reports whether a member has ended since the last call.
func (s *processSnapshot) takeDeaths(now time.Time) (some bool) {
	s.deaths.Each(func(pid int) {
		if m := s.members[pid]; m != nil && m.process != nil && !m.process.Alive() {
			m.close()
			m.ended, m.sought, some = now, now, true
			s.touch(m.share)
		}
	})
	return some
}

// update makes the members those that NVML lists.
func (s *processSnapshot) update(r reading, tenants *tenant.Set, now time.Time) {
	s.takeDeaths(now)
	for pid, memory := range r.byPID {
		s.note(pid, memory, tenants, now)
	}
	s.aging = false
	for pid, m := range s.members {
		if _, listed := r.byPID[pid]; listed {
			s.aging = s.aging || m.process == nil
			continue
		}
		if !m.live() || m.process.Exiting() {
			m.ended = now
			s.vanished = append(s.vanished, m)
		}
		m.close()
		delete(s.members, pid)
		s.touch(m.share)
	}
	s.divideGap(r, now)
}

// note gives a listed pid its member, and the member its memory.
func (s *processSnapshot) note(pid int, memory share.Bytes, tenants *tenant.Set, now time.Time) {
	m := s.members[pid]
	if m == nil {
		m = s.identify(pid, tenants, now)
		s.touch(m.share)
	} else if m.process == nil && (memory < m.memory || now.Sub(m.sought) > returnTime) {
		// The memory is the dead process's, even if another has taken its pid,
		// until there is a sign that the other uses the card.
		m.sought, m.overdue = now, now.Sub(m.ended) > MaxReturnTime
		if next := s.identify(pid, tenants, now); next.process != nil && next.process.MayHoldDriver() {
			s.touch(m.share)
			m = next
		} else {
			next.close()
		}
	}
	if s.members[pid] = m; m.memory != memory {
		m.memory = memory
		s.touch(m.share)
	}
}

func (s *processSnapshot) identify(pid int, tenants *tenant.Set, now time.Time) *member {
	process, err := s.deaths.Open(pid)
	if err != nil {
		return &member{slot: -1, ended: now, sought: now}
	}
	return &member{slot: -1, process: process, id: process.ID, share: tenants.Of(pid), inner: process.Inner()}
}

// reclaim looks again at the processes that had no share, as a container may be given one while it runs.
func (s *processSnapshot) reclaim(tenants *tenant.Set) {
	for pid, m := range s.members {
		if m.share == "" && m.live() {
			m.share = tenants.Of(pid)
			s.touch(m.share)
		}
	}
}

// divideGap explains the used memory that NVML gives to no process. As far as it
// has grown since they vanished, it is that of the vanished, the latest first.
func (s *processSnapshot) divideGap(r reading, now time.Time) {
	expected := s.unlisted
	for _, m := range s.vanished {
		expected += m.memory
	}
	gap := max(min(max(expected, r.minGap), r.maxGap), 0)
	for _, m := range slices.Backward(s.vanished) {
		if m.memory = min(m.memory, max(gap-s.unlisted, 0)); now.Sub(m.ended) > MaxReturnTime {
			m.memory = 0
		}
		gap -= m.memory
		s.touch(m.share)
	}
	s.unlisted = gap
	s.vanished = slices.DeleteFunc(s.vanished, func(m *member) bool { return m.memory == 0 })
	s.aging = s.aging || len(s.vanished) > 0
}

// all yields the members and the vanished.
func (s *processSnapshot) all(yield func(*member) bool) {
	for _, m := range s.members {
		if !yield(m) {
			return
		}
	}
	slices.Values(s.vanished)(yield)
}

func (m *member) close() {
	if m.process != nil {
		m.process.Close()
		m.process = nil
	}
}

func (s *processSnapshot) close() {
	for _, m := range s.members {
		m.close()
	}
	s.deaths.Close()
}
