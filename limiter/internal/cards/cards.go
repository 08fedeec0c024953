// Package cards is the node's GPUs, each with its watchdog and its part of the config.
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

	pacer      *pace.Pacer // the same for all cards
	reportOnly bool
	cordon     atomic.Pointer[string] // the reason, or nil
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
	pacer := pace.New(driver.Cards, options.Tenants, options.Report)
	for _, found := range driver.Cards {
		all = append(all, &Card{
			Watcher: watchdog.New(found, options), pacer: pacer,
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
func (all Cards) Run(ctx context.Context, tenants func() *tenant.Set, park watchdog.Park) {
	for _, c := range all {
		go c.sampleLoad(ctx, tenants)
		go c.Run(ctx, park)
	}
	go all[0].pacer.Run(ctx)
}

// Notify must follow each change to the tenants.
func (all Cards) Notify() {
	for _, c := range all {
		c.Notify()
	}
	all[0].pacer.Notify()
}

// Sample waits for a new view of each card that is not hung.
func (all Cards) Sample(ctx context.Context) {
	var watchers []*watchdog.Watcher
	for _, c := range all {
		watchers = append(watchers, c.Watcher)
		c.loadWanted.Store(new(time.Now()))
		retry.Wake(c.wakeLoad)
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
	use.GPUSeconds, use.HeldSeconds = c.pacer.Use(c.Card, id)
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
