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
	pages  *pages.Pages
	gpu    int // the card's place in the share, or -1 if it was not granted
	active bool
	// changed is when its page or one of its processes last did.
	changed time.Time
	tenant  *tenant.Tenant
	// limit is where the watchdog kills. It is above the guarantee if the tenant may borrow.
	guarantee, limit share.Bytes
	recent           share.Bytes
	recentAt         time.Time
	cacheRequest     cacheRequest

	// before and after are the usage page on either side of the last listing. An
	// account only counts up, so before may be from any earlier time.
	before, after []pages.Account
	members       []*member

	managed share.Bytes
	peak    share.Bytes
	kills   uint64
	overrun overrun

	// contextCost is what a context cost this tenant, if knowsCost.
	contextCost share.Bytes
	knowsCost   bool

	quietUntil time.Time // an overrun that we may not stop is left alone until then
	tolerated  time.Time // when we last reported an overrun that goes on
	searched   time.Time // when we last looked for forks

	owners []*member // scratch, parallel to after
	sample pages.Sample
}

func (m *meter) follow(t *tenant.Tenant, uuid string) {
	limit := t.Share.Most(uuid)
	if m.guarantee = t.Share.Cap(uuid); t.OffCards() {
		limit, m.guarantee = 0, 0
	}
	if !t.Share.Auto || t.OffCards() {
		m.overrun.shrunk = m.overrun.shrunk || limit < m.limit
	} else if limit > m.limit {
		m.overrun = overrun{}
	}
	m.tenant, m.pages, m.gpu, m.limit = t, t.Pages, t.Share.Index(uuid), limit
}

// read makes the last reading of the page the one before, and reports whether the new one differs.
func (m *meter) read(reader *pages.Reader) (changed bool) {
	if m.gpu >= 0 {
		m.before, m.after = m.after, reader.Accounts(m.before[:0], m.pages, m.gpu)
	}
	return !slices.Equal(m.before, m.after)
}

// restamped reports whether a process has finished a change to its unseen memory,
// such as a new context, between the two readings.
func (m *meter) restamped() bool {
	return slices.ContainsFunc(m.after, func(a pages.Account) bool {
		i, ok := findSlot(m.before, a.Slot)
		return a.Estimate.Stamp()%2 == 0 && (!ok || m.before[i].Estimate != a.Estimate)
	})
}

func (m *meter) usage() usage {
	u := usage{limit: m.limit}
	for _, p := range m.members {
		if p.live() {
			u.add(p, p.memory)
		}
	}
	return u
}

// unsettled reports whether the tenant needs watching even if the card's used memory stands still.
func (m *meter) unsettled() bool {
	return m.usage().memory > m.limit ||
		slices.ContainsFunc(m.members, func(p *member) bool { return !p.live() }) ||
		slices.ContainsFunc(m.after, func(a pages.Account) bool { return a.Estimate.Stamp()%2 == 1 })
}

// neverListed reports whether one of the tenant's processes has a context, and NVML has never shown it.
func (m *meter) neverListed() bool {
	return slices.ContainsFunc(m.after, func(a pages.Account) bool {
		return a.Estimate.Bytes() > 0 && m.pages.Measured(m.gpu, a.Slot) == 0
	})
}

// group finds each process's account, and adds up the memory of those that have none.
func (m *meter) group() {
	m.owners = append(m.owners[:0], make([]*member, len(m.after))...)
	m.managed, m.sample.Strays, m.sample.Returning = 0, 0, 0
	for _, p := range m.members {
		i := m.accountOf(p)
		switch p.hasSlot = i >= 0; {
		case p.hasSlot:
			m.owners[i], p.slot, p.hasVulkan = p, m.after[i].Slot, m.after[i].HasVulkan
			m.managed = min(m.managed+m.after[i].Managed, m.limit)
		case p.live() && p.slot < 0:
			m.sample.Strays += p.memory
		default: // a process loses its slot early in its exit
			m.sample.Returning += p.memory
		}
	}
	m.peak = max(m.peak, m.usage().memory+m.managed)
}

// reckon works out the memory that the library cannot see, from a new listing.
func (m *meter) reckon(costs *contextCosts) {
	m.group()
	m.sample.Unseen = m.sample.Unseen[:0]
	if m.tenant.Checkpoint.State != "" {
		return // it comes back with what it had, and may allocate before the next sample
	}
	for i, after := range m.after {
		if j, ok := findSlot(m.before, after.Slot); ok {
			m.measure(m.before[j], after, m.owners[i], costs)
		}
	}
}

// publish tells the library what was last reckoned.
func (m *meter) publish(costs *contextCosts) {
	if m.gpu < 0 {
		return
	}
	cost := costs.typical
	if m.knowsCost {
		cost = m.contextCost
	}
	m.pages.SetContextCost(m.gpu, cost)
	m.pages.Publish(m.gpu, m.sample)
}

// measure works out the unseen memory of one slot. p is nil if NVML does not list its process.
func (m *meter) measure(before, after pages.Account, p *member, costs *contextCosts) {
	stamp := after.Estimate.Stamp()
	if before.PID != after.PID || before.Estimate.Stamp() != stamp || stamp%2 == 1 {
		return
	}
	old := m.pages.Measured(m.gpu, after.Slot)
	if p == nil && old == 0 {
		return // NVML may be unable to see this tenant, and then the estimate is all there is
	}
	if old.Stamp() != stamp {
		old = after.Estimate
	}
	var listed share.Bytes
	if p != nil {
		listed = p.memory
	}
	unseen := pages.Unseen(before, after, listed, old.Bytes())
	m.sample.Unseen = append(m.sample.Unseen, pages.SlotFigure{Slot: after.Slot, Figure: pages.NewStamped(stamp, unseen)})
	if p == nil {
		return
	}
	// A process's first figure, with nothing allocated yet, is that of its context.
	if !p.measured && !after.HasVulkan && after.Estimate.Bytes() > 0 && after.Reserved == after.Released && pages.Still(before, after) && unseen <= maxContextCost {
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
