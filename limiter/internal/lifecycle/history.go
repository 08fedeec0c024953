package lifecycle

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// saveEvery bounds what a crash of the daemon or a power loss takes from the figures of running shares.
const saveEvery = 30 * time.Second

// hasHistory is false for a program that only looked at the cards, as many do when they start.
func hasHistory(t *tenant.Tenant) bool {
	return t.Share.Owner.Kind != share.KindProcess || t.BookedUntil(time.Now()).LargestCap > 0
}

// recordOf describes a share. If its end was not seen, that is unknown, and counts as now.
func (l *Shares) recordOf(t *tenant.Tenant) history.Record {
	round := func(seconds float64) float64 { return math.Round(seconds*100) / 100 }
	s, ended := &t.Share, cmp.Or(t.Ended, time.Now())
	booked, parking := t.BookedUntil(ended), t.ParkingTotals(ended)
	r := history.Record{
		Share: s.ID, Kind: s.Owner.Kind, Name: cmp.Or(s.Owner.Name, s.Owner.ID), User: s.User, Command: t.Command, Image: t.Image,
		GPUs: len(s.GPUs), Cap: booked.LargestCap, ByteSeconds: math.Round(booked.ByteSeconds),
		Seconds: round(max(ended.Sub(s.Created), 0).Seconds()), WaitSeconds: round(t.Waited.Seconds()),
		End: history.Exited, ExitStatus: t.ExitStatus, Ended: ended.UTC().Truncate(time.Second),
		Parks: parking.Parks, ParkedSeconds: round(parking.ParkedSeconds), WakeSeconds: round(parking.WakeSeconds), HostMemory: parking.PeakHostMemory,
	}
	for i, use := range l.Cards.Use(s) {
		r.Peak, r.GPUSeconds, r.Kills = max(r.Peak, use.Peak), round(r.GPUSeconds+use.GPUSeconds), r.Kills+use.Kills
		if limit := s.GPUs[i].Limit; limit != 0 {
			r.Limit, r.Borrowed = max(r.Limit, limit), max(r.Borrowed, use.Peak-r.Cap)
		}
		card := history.Card{Index: -1, UUID: s.GPUs[i].UUID, GPUSeconds: round(use.GPUSeconds), ByteSeconds: math.Round(booked.ByCard[i])}
		if c := l.Cards.Get(card.UUID); c != nil {
			card.Index, card.Model = c.Card.Index, devices.Short(c.Card.Name)
		}
		if !s.Auto || card.ByteSeconds > 0 || use.Peak > 0 { // an auto share has every card, and most use one
			r.AddCard(card)
		}
	}
	succeeded := t.ExitStatus != nil && *t.ExitStatus == 0
	switch {
	case t.TimedOut:
		r.End = history.TimeLimit
	case t.Stopped:
		r.End = history.Stopped
	case r.Kills > 0 && !succeeded:
		r.End = history.Killed
	case t.Ended.IsZero():
		r.End = history.Unknown
	case (succeeded || t.ExitStatus == nil) && r.Kills == 0 && !s.Auto:
		r.Enough = l.enough(t, r.Cap, r.Peak)
	}
	return r
}

// enough gives a cap under which a job that ran well would run on any card of the node.
// It gives 0 if the peak may be short of what the job needs.
func (l *Shares) enough(t *tenant.Tenant, limit, peak share.Bytes) share.Bytes {
	processes := t.Pages.MostProcesses()
	if processes == 0 || t.Pages.Refusals() > 0 || t.Ended.Sub(t.Share.Created) < time.Second {
		return 0
	}
	largestContext := pages.DefaultContextCost // which the library charges on a card that is not yet measured
	for _, c := range l.Cards {
		view := c.View()
		watched := view.Blind == nil && view.WatchedSince.Before(t.Share.Created)
		if !watched && t.Share.Index(c.Card.UUID) >= 0 {
			return 0
		}
		largestContext = max(largestContext, view.ContextCost)
	}
	return history.Enough(limit, peak, share.Bytes(processes)*largestContext)
}

// SaveUsage writes down the running shares' figures: at once, from time to time, and when closing ends.
// It returns when the history is on disk, or has failed to get there.
func (l *Shares) SaveUsage(closing context.Context, records *ledger.Ledger) {
	defer l.History.Flush()
	var saved ledger.Usage
	for l.saveRunning(); closing.Err() == nil; {
		retry.Sleep(closing, saveEvery)
		usage := ledger.Usage{}
		if len(l.Store.Tenants().All()) > 0 {
			l.Cards.Sample(l.ctx)
		}
		l.saveRunning()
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

func (l *Shares) saveRunning() {
	var running []history.Record
	for _, t := range l.Store.Tenants().All() {
		if (t.Live() || t.State == client.StateDraining) && hasHistory(t) {
			running = append(running, l.recordOf(t))
		}
	}
	l.History.SetRunning(running)
}
