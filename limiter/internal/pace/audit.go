package pace

import (
	"context"
	"errors"
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	auditPeriod = time.Second
	// NVML's figures are up to a second late and several points off, so only a wide
	// gap that lasts counts as evidence.
	auditMargin  = share.Percent(20)
	auditStrikes = 3
	// auditPardon is how many clean periods end an offence, so that the next is reported.
	auditPardon = 60
)

// record is what the audit remembers of a tenant.
type record struct {
	charged        time.Duration
	strikes, clean int
	reported       bool
}

// judge takes in one period, in which NVML saw the tenant take one part of the
// card and its library owned up to another. It reports whether to raise an event.
func (r record) judge(seen, admitted share.Percent) (record, bool) {
	if seen <= admitted+auditMargin {
		r.strikes, r.clean = 0, r.clean+1
		r.reported = r.reported && r.clean < auditPardon
		return r, false
	}
	r.strikes, r.clean = r.strikes+1, 0
	raise := r.strikes >= auditStrikes && !r.reported
	r.reported = r.reported || raise
	return r, raise
}

// audit compares the paced tenants' word with NVML's until ctx ends. A hung card holds up only this.
func (p *Pacer) audit(ctx context.Context) {
	tick := time.NewTicker(auditPeriod)
	defer tick.Stop()
	var cursor uint64
	var records map[share.ID]record
	for last := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		byPID, next, err := p.card.Utilisation(cursor)
		if errors.Is(err, errors.ErrUnsupported) {
			return
		}
		seen := map[share.ID]share.Percent{}
		for pid, part := range byPID {
			seen[p.tenants().Of(pid)] += part
		}
		now, before := time.Now(), records
		records = map[share.ID]record{}
		for _, t := range p.pacedNow() {
			id := t.Share.ID
			r, known := before[id]
			charged := p.charged(id)
			admitted := share.Percent(100 * max(charged-r.charged, 0).Seconds() / now.Sub(last).Seconds())
			r.charged = charged
			raise := false
			if known && err == nil {
				r, raise = r.judge(min(seen[id], 100), admitted)
			}
			if records[id] = r; raise {
				p.report(client.Event{
					Kind: client.EventUngated, Share: id, Owner: t.Share.Owner, GPU: p.card.UUID,
					Message: fmt.Sprintf("%v takes about %.0f%% of %v, but only %.0f%% passes its gate. It works around gpu-shared's "+
						"libcuda, or queued the work before pacing began; stop it, or give it a MIG partition",
						t.Share.Owner, float64(min(seen[id], 100)), p.card, float64(admitted)),
				})
			}
		}
		cursor, last = next, now
	}
}
