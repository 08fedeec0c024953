package watchdog

import (
	"cmp"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// meter measures one tenant on one card.
type meter struct {
	tenant *tenant.Tenant
	gpu    int // the card's place in the share, or -1 if it was not granted

	// before and after are the usage page on either side of the call to NVML.
	before, after []pages.Account
	// idle means that the page has stood still, so that the last sample's after
	// can serve as this one's before.
	idle bool
	// steady means that it was idle in the last sample too.
	steady  bool
	members []*member

	held    share.Bytes // by live processes, as NVML says
	managed share.Bytes
	peak    share.Bytes
	kills   uint64

	// contextCost is what a context cost this tenant, if knowsCost.
	contextCost share.Bytes
	knowsCost   bool
	quietUntil  time.Time // an overrun is not reported again before this

	owners []*member // scratch, parallel to after
	sample pages.Sample
}

func (m *meter) readBefore(reader *pages.Reader) {
	if m.idle {
		m.before, m.after = m.after, m.before
	} else {
		m.before = reader.Accounts(m.before[:0], m.tenant.Pages, m.gpu)
	}
}

// readAfter reports whether a new context would have been measured, had the
// page been read afresh before NVML.
func (m *meter) readAfter(reader *pages.Reader) (missed bool) {
	m.after = reader.Accounts(m.after[:0], m.tenant.Pages, m.gpu)
	wasIdle := m.idle
	m.idle = slices.Equal(m.before, m.after)
	m.steady = wasIdle && m.idle
	return wasIdle && !m.idle && !slices.EqualFunc(m.before, m.after, func(a, b pages.Account) bool { return a.Estimate == b.Estimate })
}

// add counts a process that NVML lists.
func (m *meter) add(p *member) {
	m.members = append(m.members, p)
	if p.live() {
		m.held += p.held
	}
}

// reckon works out the memory that the library cannot see.
func (m *meter) reckon(costs *contextCosts) {
	m.sample = pages.Sample{Unseen: m.sample.Unseen[:0]}
	m.owners = append(m.owners[:0], make([]*member, len(m.after))...)
	m.managed = 0
	for _, p := range m.members {
		switch i := m.accountOf(p); {
		case i >= 0:
			m.owners[i], p.slot = p, m.after[i].Slot
			m.managed += m.after[i].Managed
		case p.live() && p.slot < 0:
			m.sample.Strays += p.held
		default: // a process loses its slot early in its exit
			m.sample.Returning += p.held
		}
	}
	for i, after := range m.after {
		if j, ok := findSlot(m.before, after.Slot); ok {
			m.measure(m.before[j], after, m.owners[i], costs)
		}
	}
	m.managed = min(m.managed, m.tenant.Share.GPUs[m.gpu].Cap)
	m.peak = max(m.peak, m.held+m.managed)
}

// publish tells the library what was last reckoned.
func (m *meter) publish(costs *contextCosts) {
	cost := costs.typical
	if m.knowsCost {
		cost = m.contextCost
	}
	m.tenant.Pages.SetContextCost(m.gpu, cost)
	m.tenant.Pages.Publish(m.gpu, m.sample)
}

// measure works out the unseen memory of one slot. p is nil if NVML does not list its process.
func (m *meter) measure(before, after pages.Account, p *member, costs *contextCosts) {
	stamp := after.Estimate.Stamp()
	if before.PID != after.PID || before.Estimate.Stamp() != stamp || stamp%2 == 1 {
		return
	}
	old := m.tenant.Pages.Measured(m.gpu, after.Slot)
	if p == nil && old == 0 {
		return // NVML may be unable to see this tenant, and then the estimate is all there is
	}
	if old.Stamp() != stamp {
		old = after.Estimate
	}
	var held share.Bytes
	if p != nil {
		held = p.held
	}
	unseen := pages.Unseen(before, after, held, old.Bytes())
	m.sample.Unseen = append(m.sample.Unseen, pages.SlotFigure{Slot: after.Slot, Figure: pages.NewStamped(stamp, unseen)})
	if p == nil {
		return
	}
	// A process's first figure, with nothing allocated yet, is that of its context.
	if !p.measured && after.Estimate.Bytes() > 0 && after.Reserved == after.Released && pages.Still(before, after) && unseen <= maxContextCost {
		if !m.knowsCost {
			costs.vote(unseen)
		}
		m.contextCost, m.knowsCost = unseen, true
	}
	p.unseen, p.measured = unseen, true
}

// accountOf gives the index in m.after of a live process's account, or -1.
func (m *meter) accountOf(p *member) int {
	if !p.live() {
		return -1
	}
	owns := func(a pages.Account) bool {
		return a.PID == p.inner.PID && (a.Namespace == p.inner.Namespace || a.Namespace == 0 || p.inner.Namespace == 0)
	}
	if i, ok := findSlot(m.after, p.slot); ok && owns(m.after[i]) {
		return i
	}
	return slices.IndexFunc(m.after, owns)
}

func findSlot(accounts []pages.Account, slot int) (int, bool) {
	if slot >= 0 && slot < len(accounts) && accounts[slot].Slot == slot {
		return slot, true
	}
	return slices.BinarySearchFunc(accounts, slot, func(a pages.Account, slot int) int { return cmp.Compare(a.Slot, slot) })
}

const maxContextCost = share.GiB

// contextCosts learns what a context costs on a card. Each share has one vote
// and the median wins, since a tenant can make its own figure what it likes.
type contextCosts struct {
	votes   []share.Bytes
	typical share.Bytes
}

func (c *contextCosts) vote(cost share.Bytes) {
	const kept = 9
	c.votes = append(c.votes[max(len(c.votes)+1-kept, 0):], cost)
	c.typical = slices.Sorted(slices.Values(c.votes))[len(c.votes)/2]
}
