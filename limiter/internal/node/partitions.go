package node

import (
	"errors"
	"slices"
	"time"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// leaveTime is how long the driver may hold on to a partition whose last process has ended.
const leaveTime = 3 * time.Second

// made is a partition of ours.
type made struct {
	ledger.Made
	// stuck is when the driver first refused to destroy it.
	stuck time.Time
}

func samePlace(a, b share.Partition) bool {
	return a.Profile == b.Profile && a.Start == b.Start
}

// holder gives the tenant that has a partition, or nil.
func holder(tenants *tenant.Set, uuid string, p share.Partition) *tenant.Tenant {
	for _, t := range tenants.On(uuid) {
		if samePlace(t.Share.GPUs[0].Partition, p) {
			return t
		}
	}
	return nil
}

func (n *Node) ours(uuid string, p share.Partition) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.made, func(m *made) bool { return m.GPU == uuid && samePlace(m.Partition, p) })
}

// makePartition makes the partition that g names, and fills in its UUID. What
// a failure leaves is reclaimed. It needs n.changing.
func (n *Node) makePartition(g *share.GPU, layout *mig.Layout) error {
	c := n.card(g.UUID)
	profile := layout.Profiles[slices.IndexFunc(layout.Profiles, func(p mig.Profile) bool { return p.Name == g.Partition.Profile })]

	m := &made{Made: ledger.Made{Boot: n.boot, GPU: g.UUID, Partition: g.Partition}}
	if err := n.ledger.PutMade(m.Made); err != nil {
		return err
	}
	n.mu.Lock()
	n.made = append(n.made, m)
	n.mu.Unlock()

	instance, err := c.Card.CreatePartition(profile, g.Partition.Start)
	if errors.Is(err, mig.ErrNothingMade) {
		n.forget(m) // someone else may have just taken that place
	}
	if err != nil {
		return refuse(client.CodeInternal, "making a %s partition on %v: %v; see `gpu-shared mig list`, and try again", profile.Name, c.Card, err)
	}
	g.Partition.UUID = instance.UUID
	n.mu.Lock()
	m.Partition.UUID = instance.UUID
	n.mu.Unlock()
	return n.ledger.PutMade(m.Made)
}

func (n *Node) partitionEdits(t *tenant.Tenant) (cdi.ContainerEdits, error) {
	g := t.Share.GPUs[0]
	if c := n.card(g.UUID); c != nil {
		watchdog.Refresh(c.Watcher)
		if layout := c.View().MIG; layout != nil {
			if instance, ok := layout.Find(g.Partition); ok && instance.UUID == g.Partition.UUID {
				return n.injector.Partition(t.Record, c.Card, instance)
			}
		}
	}
	return cdi.ContainerEdits{}, refuse(client.CodeInternal, "the partition of %v has gone; see `gpu-shared mig list`, and create it again", t.Share.Owner)
}

func (n *Node) forget(m *made) {
	if err := n.ledger.RemoveMade(m.Made); err != nil {
		n.options.Log.WithError(err).Error("the record of a partition is left")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.made = slices.DeleteFunc(n.made, func(other *made) bool { return other == m })
}

// orphans gives our partitions that no share has. Unless the caller holds
// n.changing, one of them may be on its way to a share.
func (n *Node) orphans() []*made {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(n.made), func(m *made) bool { return holder(n.tenants.Load(), m.GPU, m.Partition) != nil })
}

// reclaim destroys the orphans, and reports whether one is left that should soon go. It needs n.changing.
func (n *Node) reclaim() (soon bool) {
	for _, m := range n.orphans() {
		err := n.destroy(m)
		if err == nil {
			n.forget(m)
			continue
		}
		if m.stuck.IsZero() {
			m.stuck = time.Now()
			n.options.Log.WithError(err).Infof("the %s partition of %s cannot be destroyed yet", m.Partition.Profile, m.GPU)
		}
		soon = soon || time.Since(m.stuck) < leaveTime
	}
	return soon
}

func (n *Node) destroy(m *made) error {
	c := n.card(m.GPU)
	if c == nil {
		return gpu.ErrHung
	}
	watchdog.Refresh(c.Watcher)
	view := c.View()
	if view.Err != nil || view.MIG == nil {
		return view.Err
	}
	instance, exists := view.MIG.Find(m.Partition)
	replaced := instance.UUID != "" && m.Partition.UUID != "" && instance.UUID != m.Partition.UUID
	if !exists || replaced {
		return nil
	}
	return c.Card.DestroyPartition(instance)
}

// settlePartitions gives back the room of ended shares, and brings the view of
// each card in MIG mode up to date. It needs n.changing.
func (n *Node) settlePartitions() {
	for n.reclaim() {
		time.Sleep(2 * firstRecheck)
	}
	var partitioned []*watchdog.Watcher
	for _, c := range n.cards {
		if layout := c.View().MIG; layout != nil && layout.Enabled {
			partitioned = append(partitioned, c.Watcher)
		}
	}
	watchdog.Refresh(partitioned...)
}

// reclaimSoon has the reclaimer look for orphans.
func (n *Node) reclaimSoon() {
	select {
	case n.orphaned <- struct{}{}:
	default:
	}
}

// reclaimer destroys orphans until the node closes. With none, it sleeps.
func (n *Node) reclaimer() {
	for {
		n.changing.Lock()
		soon := n.reclaim()
		left := len(n.orphans()) > 0
		n.changing.Unlock()
		var again <-chan time.Time
		if soon {
			again = time.After(5 * firstRecheck)
		} else if left {
			again = time.After(lastRecheck)
		}
		select {
		case <-again:
		case <-n.orphaned:
		case <-n.ctx.Done():
			return
		}
	}
}

func (n *Node) migStatus(c *card, layout *mig.Layout, tenants *tenant.Set) *client.MIGStatus {
	if layout == nil {
		return nil
	}
	status := &client.MIGStatus{
		Enabled: layout.Enabled, Pending: layout.Pending,
		Profiles: []client.Profile{}, Partitions: []client.PartitionStatus{},
	}
	for _, p := range layout.Profiles {
		status.Profiles = append(status.Profiles, p.Profile)
	}
	for _, i := range layout.Instances {
		p := client.PartitionStatus{
			Partition: i.Partition(), Size: i.Profile.Size, Memory: i.Profile.Memory,
			Foreign: !n.ours(c.Card.UUID, i.Partition()), Busy: i.Busy,
		}
		if t := holder(tenants, c.Card.UUID, i.Partition()); t != nil {
			p.Share = t.Share.ID
		}
		status.Partitions = append(status.Partitions, p)
	}
	return status
}
