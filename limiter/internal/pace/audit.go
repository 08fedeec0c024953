package pace

import (
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// NVML's figures are up to a second late and several points off, so only a wide
	// gap that lasts counts as evidence.
	auditMargin  = share.Percent(20)
	auditPeriods = 3
	// auditReset is how many clean periods must pass before a tenant is reported again.
	auditReset = 60
)

// record is what the audit remembers of a tenant.
type record struct {
	charged        time.Duration
	suspect, clean int
	reported       bool
}

// judge takes in one period, in which NVML saw the tenant take one part of the
// card and its library reported another. It reports whether to raise an event.
func (r record) judge(seen, admitted share.Percent) (record, bool) {
	if seen <= admitted+auditMargin {
		r.suspect, r.clean = 0, r.clean+1
		r.reported = r.reported && r.clean < auditReset
		return r, false
	}
	r.suspect, r.clean = r.suspect+1, 0
	raise := r.suspect >= auditPeriods && !r.reported
	r.reported = r.reported || raise
	return r, raise
}

// Observe takes in the part of the card that NVML saw each tenant take in the last period.
// That is the GPU time of a tenant that is not throttled, and a check on the word of one that is.
func (p *Pacer) Observe(card *gpu.Card, seen map[share.ID]share.Percent, period time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, t := range p.totals[card.Index] {
		if !t.throttled {
			t.gpu += scale(period, float64(seen[id])/100)
			t.audit.charged = t.gpu
			continue
		}
		admitted := share.Percent(100 * max(t.gpu-t.audit.charged, 0).Seconds() / period.Seconds())
		var raise bool
		t.audit, raise = t.audit.judge(seen[id], admitted)
		t.audit.charged = t.gpu
		if tenant := p.tenants().Get(id); raise && tenant != nil {
			p.report(client.Event{
				Kind: client.EventUngated, Share: id, Owner: tenant.Share.Owner, GPU: card.UUID,
				Message: fmt.Sprintf("%v takes about %.0f%% of %v, but the intercept library sees only %.0f%%. It uses Vulkan or OpenGL, goes around the library, "+
					"or queued the work before throttling began; stop it, or give it a MIG partition",
					tenant.Share.Owner, float64(seen[id]), card, float64(admitted)),
			})
		}
	}
}
