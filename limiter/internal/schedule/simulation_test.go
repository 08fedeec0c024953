package schedule

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var days = flag.Uint64("days", 200, "how many days TestSimulatedDays plays, each with its number as the seed")

func pick[T any](w *world, choices ...T) T {
	return choices[w.random.IntN(len(choices))]
}

func (w *world) between(least, most float64) share.Bytes {
	return share.Bytes((least+(most-least)*w.random.Float64())*1024) * share.MiB
}

func (w *world) about(d time.Duration) time.Duration {
	return time.Duration(w.random.ExpFloat64() * float64(d))
}

func (w *world) anyProgram() *program {
	p := &program{gap: 15 * time.Minute, top: pick(w, time.Minute, 10*time.Minute), cycles: 1 + w.random.IntN(4)}
	size := pick[share.Bytes](w, 1, 2, 2, 4, 4, 6, 8, 12, 20, 36) * gi
	p.Ask = client.Ask{Owner: share.Owner{Kind: share.KindExec}, Request: share.Request{
		Memory: share.Memory{Bytes: size}, GPUs: pick(w, 1, 1, 1, 1, 1, 2), Compute: pick[share.Percent](w, 0, 0, 0, 20, 60), User: pick(w, "a", "b", "c"),
		Priority: pick(w, share.PriorityLow, share.PriorityNormal, share.PriorityNormal, share.PriorityHigh), Wait: new(pick(w, 0, share.Forever, share.Forever)),
	}}
	p.base, p.peak = size/4, size
	if w.random.IntN(3) == 0 {
		p.peak += w.between(1, 6)
		p.base, p.Ask.Request.MemoryLimit.Bytes = pick(w, p.base, p.peak), p.peak+gi
	}
	if p.idlesInGaps = w.random.IntN(3) == 0; p.idlesInGaps {
		p.Ask.Request.ParkAfter = time.Minute
	}
	p.Ask.Request.TimeLimit = pick(w, 0, 0, 20*time.Minute, time.Hour, 5*time.Hour)
	p.Ask.Request.Devices = pick(w, nil, nil, nil, nil, []string{strings.ToLower(pick(w, w.cards...).Card.Card.Name)})
	switch w.random.IntN(12) {
	case 3, 4:
		r := &p.Ask.Request
		r.Memory, r.MemoryLimit, r.Compute, r.GPUs, r.Wait = share.Memory{Auto: true}, share.Memory{}, 0, 1, nil
		p.base, p.peak = w.between(0.5, 3), w.between(3, 12)
	case 0:
		p.Ask.Owner.Kind, p.Ask.Restarts, p.cycles = share.KindContainer, true, 30
	case 1, 2:
		p.Ask.Owner.Kind, p.Ask.Request.Wait, p.Ask.PodPriority = share.KindAllotment, nil, pick[int32](w, 0, 0, 100)
		p.Ask.Request.TimeLimit = 0
	}
	return p
}

func (w *world) anyQuotas() {
	quotas := config.Config{Quotas: map[string]config.Quota{
		"a": {Memory: &share.Memory{Bytes: pick[share.Bytes](w, 12, 24) * gi}}, "b": {MemoryLimit: &share.Memory{Bytes: pick[share.Bytes](w, 16, 32) * gi}},
	}, GroupQuotas: map[string]config.Quota{"g": {Memory: &share.Memory{Bytes: pick[share.Bytes](w, 24, 48) * gi}}}}
	w.policy.Quota, w.policy.GroupQuota = quotas.QuotaOf, quotas.QuotaOfGroup
	w.policy.Groups = func(user string) []string { return map[bool][]string{true: {"g"}}[inGroup(user)] }
}

// anyFault has something go wrong, or a user step in. Each fault passes.
func (w *world) anyFault() {
	c, lasts := pick(w, w.cards...), w.about(30*time.Minute)
	switch w.random.IntN(9) {
	case 0:
		c.outsider = w.between(0, 6)
		w.after(lasts, func() { c.outsider = 0 })
	case 1:
		c.broken = true
		w.after(lasts, func() { c.broken = false })
	case 2:
		w.diskFull = true
		w.after(lasts/30, func() { w.diskFull = false })
	case 3:
		w.stop()
		w.anyQuotas()
		c.Usable = c.Total - pick(w, 0, 2*gi)
		w.after(lasts, func() { c.Usable = c.Total })
		w.counts["restarted"]++
		w.startDaemon()
	case 4:
		if waiting := w.waiting(); len(waiting) > 0 {
			if p := pick(w, waiting...); p.waiter.Class == Request && p.waiter.Waits {
				w.note("stopped", p)
				w.pause(p, lasts)
			}
		}
	case 5:
		c.cordoned = true
		w.counts["cordoned"]++
		w.after(lasts, func() { c.cordoned = false })
	default:
		w.growSeveral()
	}
}

// growSeveral is `set` on a few shares at the same moment.
func (w *world) growSeveral() {
	for _, p := range w.programs {
		if t := w.tenant(p); t != nil && t.State == client.StateRunning && !t.Share.Auto && p.waiter == nil && w.random.IntN(2) == 0 {
			next, more, loan := t.In(t.State), pick(w, 0, gi, 3*gi), pick(w, 0, 4*gi)
			for i := range next.Share.GPUs {
				g := &next.Share.GPUs[i]
				if g.Cap += more; g.Limit+loan > 0 {
					g.Limit = max(g.Limit, g.Cap) + loan
				}
			}
			w.wait(p, NewGrowth(&next.Share, time.Now()))
		}
	}
}

// playDay draws a node and a day on it. Then nothing new comes, and everyone must start and end.
func playDay(t *testing.T, seed uint64) (w *world) {
	synctest.Test(t, func(t *testing.T) {
		w = newWorld(t, seed, [][]share.Bytes{{16 * gi}, {16 * gi, 16 * gi}, {40 * gi, 11 * gi, 24 * gi}, {24 * gi, 16 * gi, 24 * gi}}[seed%4]...)
		w.hostMemory = pick[share.Bytes](w, 8, 64) * gi
		w.policy = admit.Policy{}
		w.anyQuotas()
		end := time.Now().Add(24 * time.Hour)
		every := func(d time.Duration, do func()) {
			for at := w.about(d); at < time.Until(end); at += w.about(d) {
				w.after(at, do)
			}
		}
		every(pick(w, 10*time.Minute, 25*time.Minute), func() {
			if len(w.waiting()) < 8 {
				w.submit(w.anyProgram())
			}
		})
		every(40*time.Minute, w.anyFault)
		w.run(30 * 24 * time.Hour)
		for _, p := range w.programs {
			if p.waiter == nil || !w.overQuota(p, most(p)) { // a pod may wait for a larger quota
				w.broken(6, "%s never ends: %+v", p.ID, *p)
			}
		}
	})
	return w
}

// To replay one day: go test -run 'SimulatedDays/^17$'.
func TestSimulatedDays(t *testing.T) {
	count := *days
	if testing.Short() {
		count = 8
	}
	for seed := range count {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			playDay(t, seed)
		})
	}
}

func TestSimulationReplaysExactlyAndDrawsEverything(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(8) {
		first, second := playDay(t, seed), playDay(t, seed)
		if first.trace != second.trace {
			t.Errorf("day %d went two ways: %v and %v", seed, first.counts, second.counts)
		}
		for what, count := range first.counts {
			seen[what] += count
		}
	}
	for _, what := range []string{"started", "refused", "finished", "parked", "woke", "grew", "booked as it allocated", "gave back", "killed", "out of memory", "stopped", "restarted", "cordoned", "reached its time limit"} {
		if seen[what] == 0 {
			t.Errorf("nobody %s: %v", what, seen)
		}
	}
}

// backlog plays three days of four 16Gi cards on which work always waits. docs/performance.md describes the programs.
func backlog(t *testing.T, borrows, parks bool) (w *world) {
	synctest.Test(t, func(t *testing.T) {
		w = newWorld(t, 1, 16*gi, 16*gi, 16*gi, 16*gi)
		w.hostMemory = 64 * gi
		w.onEnd = func() {
			for len(w.waiting()) < 4 {
				p := &program{base: w.between(1.5, 3), peak: w.between(6, 12), gap: 10 * time.Minute, top: 20 * time.Second, cycles: 3}
				if w.random.IntN(2) == 0 {
					p = &program{base: w.between(0.5, 1), peak: w.between(4, 10), gap: 20 * time.Minute, top: time.Minute, cycles: 6, idlesInGaps: true}
				}
				r := share.Request{Memory: share.Memory{Bytes: p.peak + gi/2}, Wait: new(share.Forever)}
				if parks && p.idlesInGaps {
					r.ParkAfter = time.Minute
				} else if borrows {
					r.MemoryLimit, r.Memory.Bytes = r.Memory, p.base+2*gi
				}
				p.Ask = client.Ask{Owner: share.Owner{Kind: share.KindExec}, Request: r}
				w.submit(p)
				w.settle()
			}
		}
		for minute := range 72 * 60 {
			w.after(time.Duration(minute)*time.Minute, w.onEnd)
		}
		w.run(72 * time.Hour)
	})
	return w
}

var gains = flag.Bool("gains", false, "have TestWorkGained print its figures")

// This is a benchmark of a virtual clock, which only a test can have.
func TestWorkGained(t *testing.T) {
	if !*gains {
		t.Skip("`make bench-queue` runs it")
	}
	fixed := backlog(t, false, false)
	for _, c := range []struct {
		name           string
		borrows, parks bool
	}{{"borrowing", true, false}, {"parking", false, true}, {"both", true, true}} {
		w := backlog(t, c.borrows, c.parks)
		waits := append(slices.Sorted(slices.Values(w.wakeWaits)), 0)
		t.Logf("%s: %.2fx the work of fixed caps; %d finished, %d killed, %d out of memory; a wake waits %v at p50 and %v at p95",
			c.name, float64(w.work)/float64(fixed.work), w.counts["finished"], w.counts["killed"], w.counts["out of memory"],
			waits[len(w.wakeWaits)/2].Round(time.Second), waits[len(w.wakeWaits)*95/100].Round(time.Second))
	}
}
