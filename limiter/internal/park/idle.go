package park

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Standing says whether a tenant may be parked, or is being parked. It does not block.
func (p *Parker) Standing(t *tenant.Tenant) (s schedule.Parking) {
	if t.Share.ParkAfterSeconds == 0 || p.HostMemory == 0 || t.State != client.StateRunning && t.State != client.StateParking {
		return s
	}
	s.Image = ledger.Checkpoint{Images: p.images(t)}.Size("")
	p.mu.Lock()
	defer p.mu.Unlock()
	switch n, latest := p.noteOf(t.Share.ID), p.Store.Tenants().Get(t.Share.ID); {
	case latest == nil:
	case latest.OffCards() || n.move != nil && n.move.parks:
		s.Leaving = true
	case n.move == nil && latest.State == client.StateRunning && time.Since(n.active).Seconds() >= t.Share.ParkAfterSeconds && time.Now().After(n.retry):
		s.IdleSince = n.active
	}
	return s
}

// ParkIdle starts to park all of some idle tenants, or none. One that cannot be parked is not idle for a while.
func (p *Parker) ParkIdle(ids []share.ID, why string) bool {
	for _, id := range ids {
		t := p.Store.Tenants().Get(id)
		if t == nil {
			return false
		}
		// Examining a tenant reads files, so it is done only for the chosen.
		if _, err := p.examine(t); err != nil {
			p.fail(id, err, false)
			return false
		}
	}
	for _, id := range ids {
		p.start(id, true, func() error { return p.park(id, why, false) })
	}
	return true
}
