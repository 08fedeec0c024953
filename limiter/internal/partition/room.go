package partition

import (
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Rooms gives the cards as admission sees them, from memory alone. With soon, it gives
// them as they will be once the driver has let go of the tenants that have just ended.
func (p *Partitions) Rooms(tenants *tenant.Set, soon bool) []admit.Card {
	p.mu.Lock()
	defer p.mu.Unlock()
	rooms := make([]admit.Card, len(p.Cards))
	for i, c := range p.Cards {
		view := c.View()
		room := c.Room(view, tenants, soon)
		switch {
		case room.Problem != "" || view.MIG == nil:
		case p.switching[c] && !soon:
			room.Problem = "its MIG mode is being changed"
		case !view.MIG.Enabled:
		case p.Standalone || len(view.MIG.Profiles) == 0:
			room.Problem = "it is in MIG mode, and only a daemon that runs as root makes partitions"
		default:
			taken, leaving := p.places(room.UUID, tenants, soon)
			room.MIG, room.Usable, room.Partitions = view.MIG, view.MIG.Whole().Memory, options(*view.MIG, taken, leaving)
		}
		c.ApplyCordon(&room)
		rooms[i] = room
	}
	return rooms
}

// places gives the partitions of a card that a share has, or that are being made or destroyed.
// With soon, those that are about to go are given apart. It needs p.mu.
func (p *Partitions) places(uuid string, tenants *tenant.Set, soon bool) (taken, leaving []share.Partition) {
	for _, t := range tenants.On(uuid) {
		if !soon || t.State != client.StateDraining || t.Restarts {
			taken = append(taken, t.Share.GPUs[0].Partition)
		}
	}
	for _, m := range p.made {
		switch {
		case m.GPU != uuid || contains(taken, m.Partition):
		case soon && !m.creating && (m.orphaned.IsZero() || time.Since(m.orphaned) < leaveTime):
			leaving = append(leaving, m.Partition)
		case m.creating || !m.orphaned.IsZero():
			taken = append(taken, m.Partition)
		}
	}
	return taken, leaving
}

// options gives the partitions that can be had. One that is taken keeps its place even
// if the layout lacks it, as it does while the partition is being made.
func options(layout mig.Layout, taken, leaving []share.Partition) []mig.Option {
	layout.Instances = slices.DeleteFunc(slices.Clone(layout.Instances), func(i mig.Instance) bool { return contains(leaving, i.Partition()) })
	for _, p := range taken {
		if profile, known := profileOf(&layout, p); known {
			if _, exists := layout.Find(p); !exists {
				layout.Instances = append(layout.Instances, mig.Instance{Profile: profile, Start: p.Start})
			}
		}
	}
	return layout.Options(func(p share.Partition) bool { return contains(taken, p) })
}

func contains(list []share.Partition, p share.Partition) bool {
	return slices.ContainsFunc(list, func(other share.Partition) bool { return samePlace(other, p) })
}

func profileOf(layout *mig.Layout, p share.Partition) (mig.Profile, bool) {
	if layout != nil {
		if i := slices.IndexFunc(layout.Profiles, func(known mig.Profile) bool { return known.Name == p.Profile }); i >= 0 {
			return layout.Profiles[i], true
		}
	}
	return mig.Profile{}, false
}

// Status gives a card's partitions, or nil if it can have none.
func (p *Partitions) Status(c *cards.Card, tenants *tenant.Set) *client.MIGStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	layout, uuid := c.View().MIG, c.Card.UUID
	if layout == nil {
		return nil
	}
	status := &client.MIGStatus{Enabled: layout.Enabled, Pending: layout.Pending, Profiles: []client.Profile{}, Partitions: []client.PartitionStatus{}}
	for _, profile := range layout.Profiles {
		status.Profiles = append(status.Profiles, profile.Profile)
	}
	for _, i := range layout.Instances {
		partition := client.PartitionStatus{
			Partition: i.Partition(), Size: i.Profile.Size, Memory: i.Profile.Memory, Busy: i.Busy,
			Foreign: !slices.ContainsFunc(p.made, func(m *made) bool { return m.GPU == uuid && samePlace(m.Partition, i.Partition()) }),
		}
		if t := holder(tenants, uuid, i.Partition()); t != nil {
			partition.Share = t.Share.ID
		}
		status.Partitions = append(status.Partitions, partition)
	}
	return status
}
