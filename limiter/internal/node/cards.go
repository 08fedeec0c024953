package node

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/pace"
	"gpu-shared.io/gpu-shared/limiter/internal/place"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// card is a GPU with its watcher and what the config says of it.
type card struct {
	*watchdog.Watcher
	pacer   *pace.Pacer
	total   share.Bytes
	reserve share.Bytes
	usable  share.Bytes
}

func (n *Node) findCards() error {
	settings, err := n.settingsByIndex()
	if err != nil {
		return err
	}
	for _, found := range n.driver.Cards {
		c := &card{Watcher: watchdog.New(found, n.watchOptions()), total: found.Total}
		c.pacer = pace.New(found, n.tenants.Load, n.watchOptions().Report)
		own, all := settings[found.Index], n.options.Config.Card
		if capacity := cmp.Or(own.Capacity, all.Capacity); capacity != nil && c.total == 0 {
			c.total = capacity.Bytes
		}
		if reserve := cmp.Or(own.Reserve, all.Reserve); reserve != nil {
			c.reserve = reserve.Of(c.total - found.Reserved)
		}
		c.usable = max(c.total-found.Reserved-c.reserve, 0) / share.MiB * share.MiB
		n.cards = append(n.cards, c)
	}
	return nil
}

// names gives the cards for place.Find.
func (n *Node) names() []place.Card {
	var known []place.Card
	for _, c := range n.driver.Cards {
		known = append(known, place.Card{Index: c.Index, UUID: c.UUID})
	}
	return known
}

func (n *Node) settingsByIndex() (map[int]config.Card, error) {
	settings := map[int]config.Card{}
	for _, name := range slices.Sorted(maps.Keys(n.options.Config.Cards)) {
		c, err := place.Find(n.names(), name)
		if err != nil {
			// Not fatal, or a card that fell off the bus would take the others' watchdog with it.
			n.options.Log.Warnf("the config's [gpu.%s] applies to nothing: %v", name, err)
			continue
		}
		if _, twice := settings[c.Index]; twice {
			return nil, fmt.Errorf("the config has two tables for GPU %d; merge [gpu.%s] into the other", c.Index, name)
		}
		settings[c.Index] = n.options.Config.Cards[name]
	}
	return settings, nil
}

// card gives nil for a card that the node no longer has.
func (n *Node) card(uuid string) *card {
	for _, c := range n.cards {
		if c.Card.UUID == uuid {
			return c
		}
	}
	return nil
}

// refresh samples every card anew. It must not be called under n.mu.
func (n *Node) refresh() {
	watchers := make([]*watchdog.Watcher, len(n.cards))
	for i, c := range n.cards {
		watchers[i] = c.Watcher
	}
	watchdog.Refresh(watchers...)
}

// wake tells whatever watches the cards that the tenants have changed.
func (n *Node) wake() {
	for _, c := range n.cards {
		c.Wake()
		c.pacer.Wake()
	}
}

func (n *Node) policy() place.Policy {
	return place.Policy{Pack: n.options.Config.Pack, Max: n.options.Config.Max}
}

// room gives a card as placement sees it. It must not be called under n.mu.
func (n *Node) room(c *card, view watchdog.View, tenants *tenant.Set) place.Card {
	room := place.Card{
		Index: c.Card.Index, Minor: c.Card.Minor, UUID: c.Card.UUID, Label: c.Card.String(),
		Reserve: c.reserve, Usable: c.usable,
	}
	for _, t := range tenants.On(c.Card.UUID) {
		g := t.Share.GPUs[t.Share.Index(c.Card.UUID)]
		room.Booked += g.Cap
		room.Compute += g.Compute
	}
	for _, p := range view.Outsiders {
		room.Others += p.Memory
	}
	room.Others += view.Unlisted
	if view.Blind != nil {
		room.Others = max(view.Used-room.Booked, 0)
	}
	switch {
	case view.Err != nil:
		room.Problem = "unhealthy: " + view.Err.Error()
	case view.Withheld != nil:
		room.Problem = view.Withheld.Error()
	case view.Exclusive && len(tenants.On(c.Card.UUID))+len(view.Outsiders) > 0:
		room.Problem = fmt.Sprintf("it is in use, and its compute mode allows one process; run `nvidia-smi -i %d -c DEFAULT`", c.Card.Index)
	case c.total == 0:
		room.Problem = "NVML cannot tell its memory; set capacity in the config"
	case view.MIG == nil:
	case !view.MIG.Enabled:
		room.MIGPending = view.MIG.Pending
	case n.options.Standalone || len(view.MIG.Profiles) == 0:
		room.Problem = "it is in MIG mode, and only a daemon that runs as root makes partitions"
	default:
		room.MIG, room.Usable = view.MIG, view.MIG.Whole().Memory
		room.Partitions = view.MIG.Options(func(p share.Partition) bool {
			return holder(tenants, room.UUID, p) != nil || n.ours(room.UUID, p)
		})
	}
	return room
}

// use gives what a share's tenant was last seen to do on a card.
func (n *Node) use(id share.ID, uuid string) (use client.Use, watched bool) {
	c := n.card(uuid)
	if c == nil {
		return use, false
	}
	view := c.View()
	use = view.Shares[id]
	use.GPUSeconds, use.HeldSeconds = c.pacer.Use(id)
	return use, view.Err == nil && view.Blind == nil
}

// guarded reports whether the watchdog holds a share on all of its cards.
func (n *Node) guarded(s *share.Share) bool {
	return !n.options.Config.ReportOnly && !slices.ContainsFunc(s.GPUs, func(g share.GPU) bool {
		_, watched := n.use(s.ID, g.UUID)
		return !watched
	})
}
