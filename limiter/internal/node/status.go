package node

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/outsiders"
	"gpu-shared.io/gpu-shared/limiter/internal/park"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
)

// Status gives the node's state, from a new sample of each card.
func (n *Node) Status(ctx context.Context) client.Status {
	n.cards.Sample(ctx)
	// Under the lock, so that a daemon that can book nothing does not answer systemd's watchdog.
	var tenants *tenant.Set
	n.store.Locked(func(now *tenant.Set) { tenants = now })
	status := client.Status{
		Version: layout.Version, Driver: n.driver.Version, DriverRoot: n.driver.Root,
		Shares: []client.ShareStatus{}, Queue: []client.Waiter{}, Users: []client.UserStatus{},
		Config:  client.ConfigFile{Path: n.options.Config.Path, SHA256: n.settings.Load().sha256},
		Parking: client.HostMemory{Used: park.HostMemoryUsed(tenants), Limit: n.options.Config.ParkingMemory},
	}
	rooms := n.partitions.Rooms(tenants, false)
	queue, kept := n.line.Queue()
	for i, room := range rooms {
		if kept != nil {
			room.Waking = kept[i].Waking
		}
		c := n.cards[i]
		view := c.View()
		card := client.GPUStatus{
			Index: room.Index, UUID: room.UUID, Name: c.Card.Name,
			Healthy: view.Err == nil && view.Withheld == nil, Problem: room.Problem, Cordoned: c.Cordoned(), Distances: room.Distances, Exclusive: view.Exclusive,
			Total: c.Total, Usable: room.Usable, Booked: room.Booked, Others: room.Others, Unlisted: view.Unlisted, Free: room.Free(),
			Compute: room.Compute, Kills: view.Kills, MIG: n.partitions.Status(c, tenants),
			Outsiders: outsiders.Named(ctx, view, &n.users), Utilisation: c.Loads(),
		}
		// A partition needs no watchdog.
		if why := cmp.Or(view.Err, view.Blind); why != nil && (card.MIG == nil || !card.MIG.Enabled) {
			card.Unwatched = why.Error()
		}
		status.GPUs = append(status.GPUs, card)
		status.LargestFit = max(status.LargestFit, min(room.Free(), n.policy().Most(room)))
	}
	for _, t := range tenants.All() {
		status.Shares = append(status.Shares, n.shareStatus(t))
	}
	totals, waiting := admit.Totals(tenants), map[string]int{}
	for _, d := range queue {
		w := waiterOf(d)
		w.Place = len(status.Queue) + 1
		status.Queue = append(status.Queue, w)
		if waiting[w.User]++; totals[w.User].Shares == 0 {
			totals[w.User] = admit.Total{}
		}
	}
	policy, groups := n.policy(), map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(totals)) {
		user := policy.Status(admit.Payer{Name: name}, totals, rooms)
		user.Waiting = waiting[name]
		status.Users = append(status.Users, user)
		for _, payer := range policy.Payers(name) {
			if payer.Group {
				groups[payer.Name] += user.Waiting
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(groups)) {
		group := policy.Status(admit.Payer{Name: name, Group: true}, totals, rooms)
		group.Waiting = groups[name]
		status.Groups = append(status.Groups, group)
	}
	return status
}

func (n *Node) shareStatus(t *tenant.Tenant) client.ShareStatus {
	status := client.ShareStatus{Share: t.Share, State: t.State, WholeCards: t.WholeCards, Bound: t.Bound(), Layers: []client.Layer{}, Refusals: t.Pages.Refusals(), Parking: n.parker.Status(t)}
	if t.Share.TimeLimitSeconds != 0 {
		status.SecondsLeft = new(max(t.Share.TimeLimit()-t.Ran(time.Now()), 0).Seconds())
	}
	own := n.cards.Of(&t.Share)
	status.Use, status.Draws = own.Use(&t.Share), slices.ContainsFunc(own, func(c *cards.Card) bool { return c.View().Drawing[t.Share.ID] })
	if t.Share.Partitioned() {
		status.Layers = append(status.Layers, client.LayerMIG)
		return status
	}
	if slices.ContainsFunc(t.Bindings, func(b ledger.Binding) bool { return b.Limited.Dir != "" }) {
		status.Layers = append(status.Layers, client.LayerDriver)
	}
	if !t.NoLibrary && !slices.ContainsFunc(own, func(c *cards.Card) bool { return c.View().Bypassed[t.Share.ID] }) {
		status.Layers = append(status.Layers, client.LayerLibrary)
	}
	if n.cards.Guard(&t.Share) {
		status.Layers = append(status.Layers, client.LayerWatchdog)
	}
	return status
}
