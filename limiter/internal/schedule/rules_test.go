package schedule

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The checks in this file work from the world alone, and use none of the planner's arithmetic.

func (w *world) broken(rule int, format string, args ...any) {
	if !w.t.Failed() {
		w.t.Errorf("rule %d at %s: "+format, append([]any{rule, time.Now().Format(time.Stamp)}, args...)...)
		w.describe()
	}
	w.agenda = nil
}

func (w *world) describe() {
	for _, c := range w.cards {
		w.t.Logf("%s: %v, an outsider of %v, broken %v, cordoned %v", c.Card.Card.UUID, c.Usable, c.outsider, c.broken, c.cordoned)
	}
	for _, p := range w.programs {
		line := fmt.Sprintf("%s of %s, priority %d %s: holds %v, leaving %v", p.ID, p.Ask.Request.User, p.Ask.PodPriority, p.Ask.Request.Priority, p.held, p.leaving)
		if t := w.tenant(p); t != nil {
			line += fmt.Sprintf(", %s for %v on %v, service %v", t.State, time.Since(t.Share.Created).Round(time.Minute), t.Share.GPUs, t.Restarts)
		}
		if p.waiter != nil {
			d := w.line.Last(p.waiter)
			line += fmt.Sprintf(", waits for %q in class %d: %v %v, coming %v, calling %v", d.Reason, d.Class, most(p), d.Images, d.Coming, p.hangUp != nil)
		}
		w.t.Log(line)
	}
}

// left gives what a card has beside the shares that count.
func (w *world) left(c *card, counts func(*program) bool) (memory share.Bytes, compute share.Percent) {
	memory, compute = c.Usable-c.outsider, 100
	for _, p := range w.on(c) {
		if s := &w.tenant(p).Share; counts(p) {
			g := s.GPUs[s.Index(c.Card.Card.UUID)]
			memory, compute = memory-g.Cap, compute-g.Compute
		}
	}
	return memory, compute
}

// isAtWork reports whether a program's auto share has booked memory. It may go on growing on a card that takes no new shares.
func (w *world) isAtWork(p *program) bool {
	t := w.tenant(p)
	return t != nil && t.Share.Auto && t.State == client.StateRunning && t.Share.GPUs[0].Cap > 0
}

func all(*program) bool { return true }

func stays(p *program) bool { return !p.ended && !p.leaving }

// partOf gives what a program's waiter would book on a card, beyond what it has.
func (w *world) partOf(p *program, c *card) (part share.GPU, may bool) {
	if p.waiter.GPUs == nil {
		return share.GPU{Cap: p.Ask.Request.Memory.Bytes, Compute: p.Ask.Request.Compute}, !c.cordoned && (p.Ask.Request.Devices == nil || strings.EqualFold(p.Ask.Request.Devices[0], c.Card.Card.Name))
	}
	t := w.tenant(p)
	i := t.Share.Index(c.Card.Card.UUID)
	if i < 0 || c.cordoned && t.Share.GPUs[i].Cap == 0 {
		return part, false
	}
	if part = p.waiter.GPUs[i]; !t.OffCards() {
		part.Cap -= t.Share.GPUs[i].Cap
		part.Compute = 0
	}
	return part, true
}

// cardsFor gives the cards that have room for a waiter beside the shares that count, if they are enough.
func (w *world) cardsFor(p *program, counts func(*program) bool) (fitting []*card) {
	for _, c := range w.cards {
		memory, compute := w.left(c, counts)
		if part, may := w.partOf(p, c); may && (!c.broken || part.Cap == 0 || w.isAtWork(p)) && part.Cap <= max(memory, 0) && part.Compute <= compute {
			fitting = append(fitting, c)
		}
	}
	if p.waiter.GPUs == nil && p.Ask.Request.GPUs > 1 {
		fitting = slices.DeleteFunc(slices.Clone(fitting), func(c *card) bool {
			return !slices.ContainsFunc(fitting, func(other *card) bool { return other != c && other.Total == c.Total })
		})
	}
	if len(fitting) < max(p.Ask.Request.GPUs, 1) {
		return nil
	}
	return fitting
}

// inGroup reports whether a user is in the one group that has a quota.
func inGroup(user string) bool { return user == "b" || user == "c" }

// overQuota reports whether a program's user, or that user's group, would pass a quota if it had those parts.
func (w *world) overQuota(p *program, gpus []share.GPU) bool {
	if w.policy.Quota == nil {
		return false
	}
	user := p.Ask.Request.User
	return w.passes(w.policy.Quota(user), p, gpus, func(other string) bool { return other == user }) ||
		inGroup(user) && w.passes(w.policy.GroupQuota("g"), p, gpus, inGroup)
}

func (w *world) passes(quota config.Quota, p *program, gpus []share.GPU, pays func(user string) bool) bool {
	var memory, limit, hadMemory, hadLimit share.Bytes
	for _, other := range w.programs {
		if t := w.tenant(other); t != nil && !other.ended && pays(t.Share.User) {
			for _, g := range t.Share.GPUs {
				if hadMemory, hadLimit = hadMemory+g.Cap, hadLimit+max(g.Cap, g.Limit); other != p {
					memory, limit = memory+g.Cap, limit+max(g.Cap, g.Limit)
				}
			}
		}
	}
	for _, g := range gpus {
		memory, limit = memory+g.Cap, limit+max(g.Cap, g.Limit)
	}
	return quota.Memory != nil && memory > max(quota.Memory.Bytes, hadMemory) || quota.MemoryLimit != nil && limit > max(quota.MemoryLimit.Bytes, hadLimit)
}

// most gives the largest share that a waiter could get.
func most(p *program) []share.GPU {
	if r := p.Ask.Request; p.waiter.GPUs == nil {
		return slices.Repeat([]share.GPU{{Cap: r.Memory.Bytes, Limit: r.MemoryLimit.Bytes}}, max(r.GPUs, 1))
	}
	return p.waiter.GPUs
}

func (w *world) waiting() []*program {
	return slices.DeleteFunc(slices.Clone(w.programs), func(p *program) bool { return p.waiter == nil })
}

func (w *world) borrowed(c *card) (sum share.Bytes) {
	for _, p := range w.on(c) {
		sum += max(p.held-w.tenant(p).Share.Cap(c.Card.Card.UUID), 0)
	}
	return sum
}

// checkStart holds rules 1, 3, 5 and 7 against a grant that is about to be booked.
func (w *world) checkStart(p *program, d Decision) {
	if w.overQuota(p, d.Start) {
		w.broken(1, "%s passes its user's quota with %v", p.ID, d.Start)
	}
	for _, c := range w.cards {
		if !slices.ContainsFunc(d.Start, func(g share.GPU) bool { return g.UUID == c.Card.Card.UUID }) {
			continue
		}
		part, may := w.partOf(p, c)
		first := w.cards[d.Start[0].UUID[len("GPU-a")]-'0']
		if d.Class == Request && (!may && (!c.broken || part.Cap > 0) || first.Total != c.Total) {
			w.broken(7, "%s gets %v, of which %s is cordoned or of another model", p.ID, d.Start, c.Card.Card.UUID)
		}
		memory, compute := w.left(c, all)
		if part.Cap > max(memory, 0) || part.Compute > compute || part.Cap > 0 && c.broken && !w.isAtWork(p) {
			w.broken(1, "%s gets %+v of a card that has %v and %v", p.ID, part, memory, compute)
		}
		if part.Cap > 0 && d.Class != Wake {
			w.checkWakesGoFirst(p, c)
		}
		if part.Cap > 0 && d.Class == Request && len(d.Start) == 1 && len(w.waiting()) == 1 {
			w.checkChoice(p, c)
		}
	}
}

func (w *world) checkWakesGoFirst(p *program, c *card) {
	for _, sleeper := range w.waiting() {
		part, may := w.partOf(sleeper, c)
		if sleeper.waiter.Class != Wake || !may || sleeper.hangUp == nil || time.Since(sleeper.called) == 0 { // it called after the grant
			continue
		}
		old := func(other *program) bool {
			return other.Ask.Restarts || time.Since(w.tenant(other).Share.Created) > serviceAge
		}
		image := w.tenant(sleeper).Checkpoint.Images[0].Size
		hopeful := !slices.ContainsFunc(w.cards, func(c *card) bool {
			_, own := w.partOf(sleeper, c)
			return own && (c.broken || max(image, sleeper.waiter.GPUs[0].Cap) > c.Usable-c.outsider || slices.ContainsFunc(w.on(c), func(other *program) bool { return other != sleeper && old(other) }))
		})
		taken, _ := w.partOf(p, c)
		if memory, _ := w.left(c, stays); hopeful && memory-taken.Cap-part.Cap < max(image-sleeper.waiter.GPUs[0].Cap, 0) {
			w.broken(5, "%s takes room that %s needs to wake", p.ID, sleeper.ID)
		}
	}
}

func (w *world) checkChoice(p *program, chosen *card) {
	harms := func(c *card) bool {
		memory, _ := w.left(c, all)
		return p.Ask.Request.Memory.Bytes > memory-w.borrowed(c)
	}
	for _, c := range w.cardsFor(p, all) {
		// The plan could not know what another that it started would borrow.
		if slices.ContainsFunc(slices.Concat(w.on(c), w.on(chosen)), func(p *program) bool { return !stays(p) || time.Since(w.tenant(p).Share.Created) == 0 }) {
			continue
		}
		if harms(chosen) && !harms(c) {
			w.broken(3, "%s harms a borrower, though card %d would do", p.ID, c.Card.Card.Index)
		}
		if len(w.on(c))+len(w.on(chosen)) == 0 && c.outsider+chosen.outsider == 0 && c.Usable < chosen.Usable {
			w.broken(7, "%s takes a card of %v, though one of %v is as idle", p.ID, chosen.Usable, c.Usable)
		}
	}
}

// checkParksHelp holds rule 3 against idle tenants that are about to be parked.
func (w *world) checkParksHelp(ids []share.ID) {
	waiting := w.waiting()
	if !slices.ContainsFunc(waiting, func(p *program) bool {
		least := most(p)
		if p.waiter.GPUs == nil {
			least = p.waiter.reach.Least
		}
		return !w.overQuota(p, least) && w.cardsFor(p, func(other *program) bool { return stays(other) && !slices.Contains(ids, other.ID) }) != nil
	}) {
		w.broken(3, "%v are parked, and nobody could start even then", ids)
	}
	if p := waiting[0]; len(waiting) == 1 && p.waiter.Class != Wake && !w.overQuota(p, most(p)) && w.cardsFor(p, stays) != nil {
		w.broken(3, "%v are parked for %s, which has room without that", ids, p.ID)
	}
}

func (w *world) checkVictim(p *program, guarantee share.Bytes) {
	if p.held <= guarantee {
		w.broken(2, "%s must give up %v, inside its guarantee of %v", p.ID, p.held, guarantee)
	}
}

// checkGuarantee holds rule 2, on a card where no outsider has taken booked memory.
func (w *world) checkGuarantee(c *card, p *program, t borrow.Tenant, lease share.Bytes, card borrow.Card) {
	if memory, _ := w.left(c, all); memory >= 0 && card.Returning == 0 && t.Allocated+t.Claim > max(lease, t.Allocated) {
		w.broken(2, "%s claims %v and has a lease of %v", p.ID, t.Allocated+t.Claim, lease)
	}
}

// checkNobodyWaitsInVain holds rules 4, 5 and 6: whoever has room waits only for another that can expect to start.
func (w *world) checkNobodyWaitsInVain() {
	waiting := w.waiting()
	for _, p := range waiting {
		if p.hangUp == nil || p.waiter.Class == Wake && w.tenant(p).State != client.StateParked || w.overQuota(p, most(p)) || w.cardsFor(p, all) == nil {
			continue
		}
		if w.line.Last(p.waiter).Coming || p.waiter.Class == Wake && p.waiter.Images[0] > p.waiter.GPUs[0].Cap {
			continue
		}
		rule := 6
		if !slices.ContainsFunc(waiting, func(first *program) bool {
			if first == p {
				return false
			}
			if w.cardsFor(first, func(*program) bool { return false }) == nil {
				rule = min(rule, 4)
				return false
			}
			rule = 5
			return first.Ask.PodPriority > 0 || w.cardsFor(first, func(other *program) bool {
				return other != first && other.Ask.Restarts && w.tenant(other).Ends().IsZero() && stays(other)
			}) != nil
		}) {
			w.broken(rule, "%s has room, and waits for %q", p.ID, w.line.Last(p.waiter).Reason)
		}
	}
}
