package cards

import (
	"context"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// NVML's own samples may be as far apart as this.
	loadPeriod = time.Second
	keptLoads  = 60
	// placementLoads is how many of them placement goes by.
	placementLoads = 10
	// wantedFor is how long the load is sampled after a Sample, on a node that has no shares.
	wantedFor = 5 * time.Second
	// firstLoadTime is how long a Sample waits for the first figure after a rest.
	firstLoadTime = 50 * time.Millisecond
)

// sampleLoad asks NVML how busy the card is, and with whose work, until ctx ends. A hung card holds up only this.
func (c *Card) sampleLoad(ctx context.Context, tenants func() *tenant.Set) {
	var cursor uint64
	var owners map[int]share.ID // of the last sample, since a process may have ended by the next
	for last := time.Now(); c.Card.Err == nil && c.awaitNextLoad(ctx, tenants); {
		var recent []share.Percent
		if busy, known := c.Card.Busy(); known {
			recent = c.Loads()
			recent = append(recent[max(len(recent)+1-keptLoads, 0):len(recent):len(recent)], busy)
		}
		c.loads.Store(&recent)

		now, all := time.Now(), tenants()
		if len(all.On(c.Card.UUID)) == 0 {
			last = now
			continue
		}
		byPID, next, err := c.Card.Utilisation(cursor)
		seen, before := map[share.ID]share.Percent{}, owners
		owners = map[int]share.ID{}
		for pid, part := range byPID {
			if part == 0 {
				continue
			}
			if owners[pid] = before[pid]; owners[pid] == "" {
				owners[pid] = all.Of(pid)
			}
			seen[owners[pid]] = min(seen[owners[pid]]+part, 100)
		}
		if err == nil {
			c.pacer.Observe(c.Card, seen, min(now.Sub(last), 2*loadPeriod))
		}
		cursor, last = next, now
	}
}

// awaitNextLoad reports false if ctx has ended. While nobody has a use for the load, it sleeps and Loads gives none.
func (c *Card) awaitNextLoad(ctx context.Context, tenants func() *tenant.Set) bool {
	var due <-chan time.Time
	wake := c.wakeLoad
	if wanted := c.loadWanted.Load(); len(tenants().All()) == 0 && (wanted == nil || time.Since(*wanted) > wantedFor) {
		c.loads.Store(nil)
	} else if c.loads.Load() == nil {
		return ctx.Err() == nil
	} else {
		due, wake = time.After(loadPeriod-time.Duration(time.Now().UnixNano())%loadPeriod), nil // all cards in step
	}
	select {
	case <-ctx.Done():
	case <-due:
	case <-wake:
	}
	return ctx.Err() == nil
}

// Loads gives how busy the card was in each of the last seconds, oldest first. The caller must not change it.
func (c *Card) Loads() []share.Percent {
	if recent := c.loads.Load(); recent != nil {
		return *recent
	}
	return nil
}

func (c *Card) load() (mean share.Percent) {
	recent := c.Loads()
	recent = recent[max(len(recent)-placementLoads, 0):]
	for _, busy := range recent {
		mean += busy / share.Percent(len(recent))
	}
	return mean
}
