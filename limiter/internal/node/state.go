package node

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/park"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
)

func (n *Node) rooms() []admit.Card {
	return n.partitions.Rooms(n.store.Tenants(), false)
}

// state gives the node as its scheduler sees it.
func (n *Node) state() schedule.State {
	tenants := n.store.Tenants()
	state := schedule.State{
		Now: time.Now(), Cards: n.partitions.Rooms(tenants, false), Soon: n.partitions.Rooms(tenants, true),
		Totals: admit.Totals(tenants), HostMemory: n.parker.HostMemory - park.HostMemoryUsed(tenants), Policy: n.policy(),
	}
	for _, t := range tenants.All() {
		s := schedule.Share{
			Share: &t.Share, Parked: t.OffCards(), Ending: t.State == client.StateDraining && !t.Restarts, Service: t.Restarts, Ends: t.Ends(),
			Uses: n.cards.Unlent(t), Parking: n.parker.Standing(t),
		}
		if s.Leaving && t.State == client.StateRunning { // it has not booked its host memory yet
			state.HostMemory -= s.Image
		}
		state.Shares = append(state.Shares, s)
	}
	return state
}
