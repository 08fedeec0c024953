package watchdog

import (
	"time"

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

	running   []*member // scratch
	processes []*proc.Process
}

// update makes the members those that NVML lists.
func (c *census) update(held map[int]share.Bytes, tenants *tenant.Set, now time.Time) {
	c.running, c.processes = c.running[:0], c.processes[:0]
	for pid, m := range c.members {
		if _, listed := held[pid]; !listed {
			m.close()
			delete(c.members, pid)
		} else if m.process != nil {
			c.running, c.processes = append(c.running, m), append(c.processes, m.process)
		}
	}
	proc.EachEnded(c.processes, func(i int) {
		c.running[i].close()
		c.running[i].ended = now
	})

	for pid, figure := range held {
		m := c.members[pid]
		switch {
		case m == nil:
			c.members[pid] = identify(pid, figure, tenants, now)
		case m.process != nil:
			m.held = figure
		case figure < m.held || now.Sub(m.ended) > returnTime:
			// Until now the figure was the dead process's, even if another had
			// taken its pid: that one must not answer for it.
			if next := identify(pid, figure, tenants, now); next.process != nil {
				c.members[pid] = next
			} else if m.held = figure; now.Sub(m.ended) > returnTime {
				m.stranger, m.ended = true, now
			}
		}
	}
}

func identify(pid int, held share.Bytes, tenants *tenant.Set, now time.Time) *member {
	m := &member{held: held, slot: -1}
	process, err := proc.Open(pid)
	if err != nil {
		m.ended = now
		return m
	}
	m.process, m.share, m.inner = process, tenants.Of(pid), process.Inner()
	return m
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
}
