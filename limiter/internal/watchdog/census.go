package watchdog

import (
	"os"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// returnTime is how long the driver may go on listing a process that has ended.
const returnTime = 3 * time.Second

// member is a pid that NVML lists on a card.
type member struct {
	process *proc.Process // nil once it has ended, or if it could not be found
	inner   proc.Inner
	share   share.ID
	held    share.Bytes
	ended   time.Time

	// leaving is set for a process that has not ended yet, but is sure to.
	leaving bool
	// stranger is set for a pid that stays listed, but names no process that we can see.
	stranger bool

	slot     int // in the usage page, or -1 if it never had one
	unseen   share.Bytes
	measured bool
}

func (m *member) live() bool {
	return m.process != nil && !m.leaving
}

// census remembers whose each listed process is, so that /proc is read once for
// a process and not once for each sample.
type census struct {
	members map[int]*member
	deaths  *proc.Deaths

	// While the census is settled, the same listing again changes nothing.
	listing gpu.Listing
	settled bool
}

// update makes the members those that NVML lists, and reports whether they may have changed.
func (c *census) update(listing gpu.Listing, tenants *tenant.Set, now time.Time) (changed bool) {
	c.deaths.Each(func(pid int) {
		if m := c.members[pid]; m != nil && m.process != nil && !m.process.Alive() {
			m.close()
			m.ended, c.settled = now, false
		}
	})
	if c.settled && slices.Equal(listing, c.listing) {
		return false
	}
	c.listing = append(c.listing[:0], listing...)

	held := listing.ByPID()
	c.note(held, tenants, now)
	c.settled = true
	for pid, m := range c.members {
		if _, listed := held[pid]; !listed {
			m.close()
			delete(c.members, pid)
		} else if m.process == nil {
			c.settled = false // time alone changes what it is taken for
		}
	}
	return true
}

// note gives each listed pid a member, and each member its figure.
func (c *census) note(held map[int]share.Bytes, tenants *tenant.Set, now time.Time) {
	for pid, figure := range held {
		m := c.members[pid]
		switch {
		case m == nil:
			c.members[pid] = c.identify(pid, figure, tenants, now)
		case m.process != nil:
			m.held = figure
		case figure < m.held || now.Sub(m.ended) > returnTime:
			// Until now the figure was the dead process's, even if another had
			// taken its pid: that one must not answer for it.
			if next := c.identify(pid, figure, tenants, now); next.process != nil {
				c.members[pid] = next
			} else if m.held = figure; now.Sub(m.ended) > returnTime {
				m.stranger, m.ended = true, now
			}
		}
	}
}

func (c *census) identify(pid int, held share.Bytes, tenants *tenant.Set, now time.Time) *member {
	m := &member{held: held, slot: -1}
	process, err := c.deaths.Open(pid)
	if err != nil {
		m.ended = now
		return m
	}
	m.process, m.share, m.inner = process, tenants.Of(pid), process.Inner()
	return m
}

// open fails before Linux 5.3, where no process can be signalled safely.
func (c *census) open() error {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return err
	}
	self.Close()
	c.members = map[int]*member{}
	c.deaths, err = proc.NewDeaths()
	return err
}

func (m *member) close() {
	if m.process != nil {
		m.process.Close()
		m.process = nil
	}
}

func (c *census) close() {
	for _, m := range c.members {
		m.close()
	}
	clear(c.members)
	c.deaths.Close()
}
