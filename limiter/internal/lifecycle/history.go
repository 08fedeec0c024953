package lifecycle

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
)

// saveEvery bounds what a crash of the daemon loses of the tenants' peaks and GPU time.
const saveEvery = 30 * time.Second

// recordOf describes a share whose processes have gone. With no time of its end, that was while the daemon was away.
func (l *Shares) recordOf(t *tenant.Tenant) history.Record {
	round := func(seconds float64) float64 { return math.Round(seconds*100) / 100 }
	s := &t.Share
	r := history.Record{
		Share: s.ID, Kind: s.Owner.Kind, Name: cmp.Or(s.Owner.Name, s.Owner.ID), User: s.User, Command: t.Command, Image: t.Image,
		GPUs: len(s.GPUs), WaitSeconds: round(t.Waited.Seconds()), End: history.Exited, ExitStatus: t.ExitStatus,
		Ended: cmp.Or(t.Ended, time.Now()),
	}
	r.Seconds, r.Ended = round(max(r.Ended.Sub(s.Created), 0).Seconds()), r.Ended.UTC().Truncate(time.Second)
	parking := t.ParkingTotals(cmp.Or(t.Ended, time.Now()))
	r.Parks, r.ParkedSeconds, r.WakeSeconds, r.HostMemory = parking.Parks, round(parking.ParkedSeconds), round(parking.WakeSeconds), parking.PeakHostMemory
	var kills uint64
	for i, use := range l.Cards.Use(s) {
		r.Cap, r.Peak = max(r.Cap, s.GPUs[i].Cap), max(r.Peak, use.Peak)
		if limit := s.GPUs[i].Limit; limit != 0 {
			r.Limit, r.Borrowed = max(r.Limit, limit), max(r.Borrowed, use.Peak-s.GPUs[i].Cap)
		}
		r.GPUSeconds, kills = round(r.GPUSeconds+use.GPUSeconds), kills+use.Kills
	}
	succeeded := t.ExitStatus != nil && *t.ExitStatus == 0
	switch {
	case t.Stopped:
		r.End = history.Stopped
	case kills > 0 && !succeeded:
		r.End = history.Killed
	case t.Ended.IsZero():
		r.End = history.Unknown
	case (succeeded || t.ExitStatus == nil) && t.Pages.Refusals() == 0:
		r.Enough = history.Enough(r.Cap, r.Peak)
	}
	return r
}

// SaveUsage writes the tenants' peaks and counts down from time to time, and a last time when closing ends.
func (l *Shares) SaveUsage(closing context.Context, records *ledger.Ledger) {
	var saved ledger.Usage
	for closing.Err() == nil {
		sleep(closing, saveEvery)
		usage := ledger.Usage{}
		if len(l.Store.Tenants().All()) > 0 {
			l.Cards.Sample(l.ctx)
		}
		for _, t := range l.Store.Tenants().All() {
			if uses := l.Cards.Use(&t.Share); slices.ContainsFunc(uses, func(use client.Use) bool { return use != client.Use{} }) {
				usage[t.Share.ID] = uses
			}
		}
		if maps.EqualFunc(usage, saved, slices.Equal) {
			continue
		}
		if err := records.PutUsage(usage); err != nil {
			l.Log.WithError(err).Warn("the tenants' peaks and GPU time would not survive a restart")
		} else {
			saved = usage
		}
	}
}
