package cards

import (
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// restartDoubt is how long after a container has ended its engine may still turn out to have stopped it for good.
const restartDoubt = 5 * time.Second

// Room gives the card as admission sees it, but for its partitions. With soon, it
// leaves out the memory of ended processes, which the driver is about to free.
func (c *Card) Room(view watchdog.View, tenants *tenant.Set, soon bool) admit.Card {
	room := admit.Card{
		Index: c.Card.Index, Minor: c.Card.DeviceMinor(), Bus: c.Card.Bus, UUID: c.Card.UUID, Label: c.Card.String(),
		Model: c.Card.Name, Distances: c.Card.Distances, Reserve: c.Reserve, Usable: c.Usable, Others: view.Unlisted, Load: c.load(),
	}
	users := len(view.Outsiders)
	var booked, mayBeLent share.Bytes
	for _, t := range tenants.On(room.UUID) {
		if t.OffCards() {
			continue
		}
		g := t.Share.GPUs[t.Share.Index(room.UUID)]
		booked, mayBeLent = booked+g.Cap, mayBeLent+max(min(g.Limit, view.Used)-g.Cap, 0)
		if !soon || t.State != client.StateDraining || t.Restarts {
			room.Booked, room.Compute, users = room.Booked+g.Cap, room.Compute+g.Compute, users+int(min(g.Cap, 1))
		}
		room.Unsettled = room.Unsettled || t.Restarts && t.Leaving() && time.Since(t.Ended) < restartDoubt
	}
	// What a share holds past its cap is not free either, unless it is a loan that can be taken back.
	// On a card that it was not granted, that is all that it holds.
	count := func(id share.ID) {
		held := view.Allocated[id]
		if !soon {
			held += view.Returning[id]
		}
		if t := tenants.Get(id); t != nil && !t.OffCards() {
			held = max(held-t.Share.Cap(room.UUID), 0)
			if loan := min(held, t.Share.Most(room.UUID)-t.Share.Cap(room.UUID)); !c.reportOnly {
				room.Borrowed, held = room.Borrowed+loan, held-loan
			}
		}
		room.Others += held
	}
	for id := range view.Allocated {
		count(id)
	}
	for id := range view.Returning {
		if _, counted := view.Allocated[id]; !counted {
			count(id)
		}
	}
	for _, p := range view.Outsiders {
		room.Others += p.Memory
	}
	if view.Blind != nil {
		room.Others, room.Borrowed = max(view.Used-booked, min(mayBeLent, view.Used)), 0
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

// Unlent gives what cannot be lent to others of each of a tenant's cards: what it holds, and a margin.
func (all Cards) Unlent(t *tenant.Tenant) []share.Bytes {
	unlent := make([]share.Bytes, len(t.Share.GPUs))
	for i, g := range t.Share.GPUs {
		if c := all.Get(g.UUID); c != nil {
			view := c.View()
			held := view.Allocated[t.Share.ID]
			if unlent[i] = max(held, g.Cap); t.Lends && !view.Bypassed[t.Share.ID] {
				unlent[i] = min(unlent[i], held+borrow.Margin)
			}
		}
	}
	return unlent
}
