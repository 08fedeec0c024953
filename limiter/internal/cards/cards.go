// Package cards is the node's GPUs, each with its watchdog, its pacer and its part of the config.
package cards

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/pace"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Card is one GPU.
type Card struct {
	*watchdog.Watcher
	// Total is NVML's figure, or the config's where NVML has none.
	Total share.Bytes
	// Unbooked is set in a standalone node beside a daemon: what that one has free.
	Unbooked atomic.Pointer[share.Bytes]

	pacer      *pace.Pacer
	reportOnly bool
	loads      atomic.Pointer[[]share.Percent]
	loadWanted atomic.Pointer[time.Time]
	wakeLoad   chan struct{}
	carried    map[share.ID]client.Use // from the last daemon; never changes after Run
}

// Cards are in NVML's order.
type Cards []*Card

// New gives the driver's cards, which nothing watches until Run.
func New(driver *gpu.Driver, settings config.Config, options watchdog.Options) (Cards, error) {
	var all Cards
	for _, found := range driver.Cards {
		all = append(all, &Card{
			Watcher: watchdog.New(found, options), pacer: pace.New(found, options.Tenants, options.Report),
			Total: found.Total, reportOnly: options.ReportOnly, carried: map[share.ID]client.Use{}, wakeLoad: make(chan struct{}, 1),
		})
	}
	tables := map[*Card]config.Card{}
	for _, name := range slices.Sorted(maps.Keys(settings.Cards)) {
		c, err := all.Find(name)
		if err != nil {
			// Not fatal, or a card that fell off the bus would take the others' watchdog with it.
			options.Log.Warnf("the config's [gpu.%s] applies to nothing: %v", name, err)
			continue
		}
		if _, twice := tables[c]; twice {
			return nil, fmt.Errorf("the config has two tables for GPU %d; merge [gpu.%s] into the other", c.Card.Index, name)
		}
		tables[c] = settings.Cards[name]
	}
	for _, c := range all {
		if capacity := cmp.Or(tables[c].Capacity, settings.Card.Capacity); capacity != nil && c.Total == 0 {
			c.Total = capacity.Bytes
		}
		if reserve := cmp.Or(tables[c].Reserve, settings.Card.Reserve); reserve != nil {
			c.Reserve = reserve.Of(c.Total - c.Card.Reserved)
		}
		c.Usable = max(c.Total-c.Card.Reserved-c.Reserve, 0) / share.MiB * share.MiB
	}
	return all, nil
}

// Run starts to watch and to throttle, until ctx ends.
func (all Cards) Run(ctx context.Context, tenants func() *tenant.Set) {
	for _, c := range all {
		go c.sampleLoad(ctx, tenants)
		go c.Run(ctx)
		go c.pacer.Run(ctx)
	}
}

// Wake must follow each change to the tenants.
func (all Cards) Wake() {
	for _, c := range all {
		c.Wake()
		c.pacer.Wake()
	}
}

// Sample waits for a new view of each card that is not hung.
func (all Cards) Sample(ctx context.Context) {
	watchers := make([]*watchdog.Watcher, len(all))
	for i, c := range all {
		watchers[i] = c.Watcher
		c.wantLoad()
	}
	watchdog.Sample(ctx, watchers...)
	retry.For(ctx, firstLoadTime, time.Millisecond, func() bool {
		return !slices.ContainsFunc(all, func(c *Card) bool { return c.loads.Load() == nil && c.View().Err == nil })
	})
}

// Find gives the card that has an index, a UUID, or a unique prefix of one.
func (all Cards) Find(name string) (*Card, error) {
	known := make([]admit.Card, len(all))
	for i, c := range all {
		known[i] = admit.Card{Index: i, UUID: c.Card.UUID}
	}
	found, err := admit.Find(known, name)
	if err != nil {
		return nil, err
	}
	return all[found.Index], nil
}

// Get gives nil for a card that the node no longer has.
func (all Cards) Get(uuid string) *Card {
	if i := slices.IndexFunc(all, func(c *Card) bool { return c.Card.UUID == uuid }); i >= 0 {
		return all[i]
	}
	return nil
}

// Of gives those of a share's cards that the node still has.
func (all Cards) Of(s *share.Share) Cards {
	return slices.DeleteFunc(slices.Clone(all), func(c *Card) bool { return s.Index(c.Card.UUID) < 0 })
}

// Watched reports whether NVML tells what each process holds, on all of these cards.
func (all Cards) Watched() bool {
	return !slices.ContainsFunc(all, func(c *Card) bool { view := c.View(); return view.Err != nil || view.Blind != nil })
}

// Guard reports whether the watchdog would stop an overrun of a share, on each of its cards.
func (all Cards) Guard(s *share.Share) bool {
	own := all.Of(s)
	return len(own) == len(s.GPUs) && own.Watched() && !own[0].reportOnly
}

// Use gives what a share's tenant was last seen to do on the card.
func (c *Card) Use(id share.ID) client.Use {
	use := c.View().Shares[id]
	use.GPUSeconds, use.HeldSeconds = c.pacer.Use(id)
	old := c.carried[id]
	use.Peak, use.Kills = max(use.Peak, old.Peak), use.Kills+old.Kills
	use.GPUSeconds, use.HeldSeconds = use.GPUSeconds+old.GPUSeconds, use.HeldSeconds+old.HeldSeconds
	return use
}

// Use gives Card.Use for each of a share's cards, in its order.
func (all Cards) Use(s *share.Share) []client.Use {
	uses := make([]client.Use, len(s.GPUs))
	for _, c := range all.Of(s) {
		i := s.Index(c.Card.UUID)
		if uses[i] = c.Use(s.ID); s.GPUs[i].Limit != 0 {
			uses[i].Borrowed = max(uses[i].Memory-s.GPUs[i].Cap, 0)
		}
	}
	return uses
}

// Carry has Use go on from what it gave the last daemon. It must come before Run.
func (all Cards) Carry(s *share.Share, uses []client.Use) {
	for _, c := range all.Of(s) {
		if i := s.Index(c.Card.UUID); i < len(uses) {
			c.carried[s.ID] = uses[i]
		}
	}
}

// Room gives the card as admission sees it, but for its partitions. With soon, it
// leaves out the memory of ended processes, which the driver is about to free.
func (c *Card) Room(view watchdog.View, tenants *tenant.Set, soon bool) admit.Card {
	room := admit.Card{
		Index: c.Card.Index, Minor: c.Card.DeviceMinor(), Bus: c.Card.Bus, UUID: c.Card.UUID, Label: c.Card.String(),
		Reserve: c.Reserve, Usable: c.Usable, Others: view.Unlisted, Load: c.load(),
	}
	users := len(view.Outsiders)
	for _, t := range tenants.On(room.UUID) {
		switch g := t.Share.GPUs[t.Share.Index(room.UUID)]; {
		case t.State == client.StateParked && !t.Called.IsZero():
			room.Waking, room.WakingCompute = room.Waking+g.Cap, room.WakingCompute+g.Compute
		case t.OffCards():
		case !soon || t.State != client.StateDraining || t.Restarts:
			room.Booked, room.Caps = room.Booked+g.Cap, append(room.Caps, g.Cap)
			room.Compute += g.Compute
			users++
		}
	}
	// What a share holds past its cap is not free either, unless it is borrowed. On a card that it was not granted, that is all.
	past := func(id share.ID) share.Bytes {
		returning := view.Returning[id]
		if soon {
			returning = 0
		}
		if t := tenants.Get(id); t != nil && t.OffCards() {
			return view.Held[id] + returning
		} else if t != nil {
			return max(view.Held[id]+returning-t.Share.Most(room.UUID), 0)
		}
		return returning
	}
	for id := range view.Held {
		room.Others += past(id)
	}
	for id := range view.Returning {
		if _, counted := view.Held[id]; !counted {
			room.Others += past(id)
		}
	}
	for _, p := range view.Outsiders {
		room.Others += p.Memory
	}
	if view.Blind != nil {
		room.Others = max(view.Used-booked(tenants, room.UUID), 0)
	}
	if free := c.Unbooked.Load(); free != nil {
		room.Booked += max(room.Free()-*free, 0)
	}

	switch {
	case view.Err != nil:
		room.Problem = "unhealthy: " + view.Err.Error()
	case view.Withheld != nil:
		room.Problem = view.Withheld.Error()
	case view.Exclusive && users > 0 && (view.MIG == nil || !view.MIG.Enabled):
		room.Problem = fmt.Sprintf("it is in use, and its compute mode EXCLUSIVE_PROCESS allows one process; run `nvidia-smi -i %d -c DEFAULT`", room.Index)
	case c.Total == 0:
		room.Problem = "NVML cannot tell its memory; set capacity in the config"
	}
	return room
}

func booked(tenants *tenant.Set, uuid string) (sum share.Bytes) {
	for _, t := range tenants.On(uuid) {
		if !t.OffCards() {
			sum += t.Share.Cap(uuid)
		}
	}
	return sum
}
