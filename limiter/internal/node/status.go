package node

import (
	"context"
	"slices"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
)

// Status gives the node's state, from a new sample of each card.
func (n *Node) Status(context.Context) client.Status {
	n.refresh()
	tenants := n.tenants.Load()
	status := client.Status{Version: layout.Version, Driver: n.driver.Version, Shares: []client.ShareStatus{}}
	for _, c := range n.cards {
		view := c.View()
		room := n.room(c, view, tenants)
		unwatched := ""
		if view.Blind != nil {
			unwatched = view.Blind.Error()
		}
		status.GPUs = append(status.GPUs, client.GPUStatus{
			Index: c.Card.Index, UUID: c.Card.UUID, Name: c.Card.Name,
			Healthy: view.Err == nil && view.Withheld == nil, Problem: room.Problem,
			Unwatched: unwatched, Exclusive: view.Exclusive, Unlisted: view.Unlisted,
			Total: c.total, Usable: room.Usable, Booked: room.Booked, Others: room.Others, Free: room.Free(),
			Compute: room.Compute, Kills: view.Kills, MIG: n.migStatus(c, view.MIG, tenants),
			Outsiders: append([]client.Process{}, view.Outsiders...),
		})
		status.LargestFit = max(status.LargestFit, min(room.Free(), n.policy().Most(room)))
	}
	for _, t := range tenants.All() {
		status.Shares = append(status.Shares, n.shareStatus(t))
	}
	return status
}

func (n *Node) shareStatus(t *tenant.Tenant) client.ShareStatus {
	status := client.ShareStatus{Share: t.Share, Bound: t.Bound(), Layers: []client.Layer{}, Refusals: t.Pages.Refusals()}
	for _, g := range t.Share.GPUs {
		use, _ := n.use(t.Share.ID, g.UUID)
		status.Use = append(status.Use, use)
	}
	if t.Share.Partitioned() {
		status.Layers = append(status.Layers, client.LayerMIG)
		return status
	}
	if slices.ContainsFunc(t.Bindings, func(b ledger.Binding) bool { return b.Limited.Dir != "" }) {
		status.Layers = append(status.Layers, client.LayerDriver)
	}
	if !t.Bare {
		status.Layers = append(status.Layers, client.LayerLibrary)
	}
	if n.guarded(&t.Share) {
		status.Layers = append(status.Layers, client.LayerWatchdog)
	}
	return status
}
