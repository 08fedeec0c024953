package admit

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// maxPassed is how many later requests of its priority may start before the oldest one does.
const maxPassed = 16

// Waiter is a complete request that takes its turn with others.
type Waiter struct {
	Ask   client.Ask
	Since time.Time

	// next puts it first among those of its priority. Order by use alone would let the
	// users who hold less take, for ever, the room that had been gathering for it.
	next   bool
	passed int

	cards []int // the indexes of those that could ever serve it
	count int
	// least is the smallest share that it could get.
	least []share.GPU
}

// NewWaiter refuses a request that could never be granted, however long it waited.
func NewWaiter(ask client.Ask, since time.Time, cards []Card, policy Policy) (*Waiter, error) {
	w := &Waiter{Ask: ask, Since: since}
	if _, err := Place(ask, cards, policy); err != nil && client.CodeOf(err) != client.CodeNoRoom {
		return nil, err
	}
	w.least, w.cards = leastOf(ask, cards, policy)
	_, w.count, _ = narrow(ask, cards) // Place has checked it
	if over := policy.overQuota(ask.Request.User, Total{}, Total{}.With(w.least), cards); over != nil {
		return nil, invalid("%v is over a quota by itself: %s. Ask for less, or have the quota raised in the node's config", ask.Owner, over())
	}
	return w, nil
}

// leastOf gives the smallest share that a valid request could get, and the indexes of the cards that could ever serve it.
func leastOf(ask client.Ask, cards []Card, policy Policy) (least []share.GPU, possible []int) {
	if len(ask.Exact) > 0 {
		return ask.Exact, nil
	}
	candidates, count, _ := narrow(ask, cards)
	for _, c := range candidates {
		if _, mayFit := obstacle(ask, count, c, policy); mayFit {
			possible, least = append(possible, c.Index), append(least, leastPart(c, ask.Request))
		}
	}
	slices.SortFunc(least, func(a, b share.GPU) int { return cmp.Compare(a.Cap, b.Cap) })
	return least[:min(count, len(least))], possible
}

// leastPart is Part, rounded up to a partition on a card in MIG mode.
func leastPart(c Card, r share.Request) share.GPU {
	if c.MIG == nil {
		return Part(c, r)
	}
	least := c.MIG.Whole()
	for _, p := range c.MIG.Profiles {
		if c.MIG.Covers(p, r.Memory, r.Compute) && p.Memory < least.Memory {
			least = p
		}
	}
	return partitionPart(c, mig.Option{Profile: least})
}

func (w *Waiter) rank() int {
	return w.Ask.Request.Priority.Rank()
}

// Order sorts a queue: by priority, then by which user holds least, then by age. A user
// counts as holding what the same user's earlier requests ask for, so users take turns.
func Order(queue []*Waiter, totals map[string]Total) {
	type place struct {
		*Waiter
		class int // lower goes first
		held  share.Bytes
	}
	places := make([]place, len(queue))
	for i, w := range queue {
		if places[i] = (place{Waiter: w, class: -2 * w.rank()}); w.next {
			places[i].class--
		}
	}
	byTurn := func(a, b place) int {
		switch {
		case a.class != b.class:
			return a.class - b.class
		case a.held != b.held:
			return cmp.Compare(a.held, b.held)
		default:
			return a.Since.Compare(b.Since)
		}
	}
	slices.SortFunc(places, byTurn)
	ahead := map[string]share.Bytes{}
	for i, p := range places {
		user := p.Ask.Request.User
		if !p.next {
			places[i].held = totals[user].Memory + ahead[user]
		}
		ahead[user] += Total{}.With(p.least).Memory
	}
	slices.SortFunc(places, byTurn)
	for i, p := range places {
		queue[i] = p.Waiter
	}
}

// Started tells the oldest in a queue that a request has started, which may have passed it.
func Started(started *Waiter, queue []*Waiter) {
	var oldest *Waiter
	for _, w := range queue {
		if w.rank() == started.rank() && w.Since.Before(cmp.Or(oldest, started).Since) {
			oldest = w
		}
	}
	if oldest != nil {
		oldest.passed++
		oldest.next = oldest.next || oldest.passed >= maxPassed
	}
}

// Plan goes down a queue in its order, and says who may start now.
//
// The first request that has to wait for a card protects it. A later one may take only as much
// of it as the first would leave over, whichever of the card's tenants end first and let it start.
// That is backfilling, with no need to know how long anything runs.
type Plan struct {
	cards  []Card
	totals map[string]Total
	policy Policy

	protections []protection // by card
	// overQuota has the first of each user's requests that waits for the quota. The later ones wait behind it.
	overQuota map[string]*Waiter
}

type protection struct {
	by *Waiter
	// What later requests may take.
	memory  share.Bytes
	compute share.Percent
}

// NewPlan starts a plan. It changes totals as it goes.
func NewPlan(cards []Card, totals map[string]Total, policy Policy) *Plan {
	return &Plan{cards: slices.Clone(cards), totals: totals, policy: policy, protections: make([]protection, len(cards)), overQuota: map[string]*Waiter{}}
}

// Next gives the share that the next in the queue may have now, or why it waits.
func (p *Plan) Next(w *Waiter) ([]share.GPU, client.WaitReason) {
	user := w.Ask.Request.User
	if first := p.overQuota[user]; first != nil || !p.withinQuota(user, w.least) {
		p.overQuota[user] = cmp.Or(first, w)
		return nil, client.WaitQuota
	}
	gpus, free := p.place(w)
	switch {
	case gpus == nil:
		p.protect(w)
		if !free {
			return nil, client.WaitRoom
		}
		return nil, client.WaitTurn
	case !p.withinQuota(user, gpus):
		return nil, client.WaitQuota
	}
	p.totals[user] = p.totals[user].With(gpus)
	for _, g := range gpus {
		i := slices.IndexFunc(p.cards, func(c Card) bool { return c.UUID == g.UUID })
		kept := &p.protections[i]
		p.cards[i].book(g)
		kept.memory, kept.compute = kept.memory-g.Cap, kept.compute-g.Compute
	}
	return gpus, ""
}

func (p *Plan) withinQuota(user string, gpus []share.GPU) bool {
	return p.policy.overQuota(user, p.totals[user], p.totals[user].With(gpus), p.cards) == nil
}

// place also reports whether the request would fit if no card were protected.
func (p *Plan) place(w *Waiter) (gpus []share.GPU, free bool) {
	var allowed []Card
	var protectors []*Waiter
	for _, i := range w.cards {
		c, kept := &p.cards[i], p.protections[i]
		part := Part(*c, w.Ask.Request)
		if c.MIG == nil && !p.policy.Fits(*c, part) {
			continue
		} else if c.MIG != nil {
			if _, fits := partition(w.Ask.Request, p.cards[i:i+1], p.policy); !fits {
				continue
			}
		}
		if !p.withinQuota(w.Ask.Request.User, []share.GPU{part}) {
			continue // a percentage is more on this card than on another
		}
		if kept.by == nil || c.MIG == nil && part.Cap <= kept.memory && part.Compute <= max(kept.compute, 0) {
			allowed = append(allowed, *c)
		} else {
			protectors = append(protectors, kept.by)
		}
	}
	if len(allowed) >= w.count {
		gpus = choose(w.Ask, w.count, allowed, p.policy)
	}
	if free = len(allowed)+len(protectors) >= w.count; gpus == nil && free {
		for _, first := range protectors {
			first.next = true
		}
	}
	return gpus, free
}

func (p *Plan) protect(w *Waiter) {
	for _, i := range w.cards {
		c := &p.cards[i]
		if p.protections[i].by != nil || c.Problem != "" {
			continue
		}
		kept, part := protection{by: w, compute: 100}, Part(*c, w.Ask.Request)
		if part.Compute > 0 {
			kept.compute = 100 - c.Compute - c.WakingCompute - part.Compute
		}
		possible := true
		if c.MIG == nil {
			kept.memory, possible = leftOver(part.Cap-c.balance(), c.Caps)
		}
		if possible { // or else processes with no share keep it off this card in any case
			p.protections[i] = kept
		}
	}
}

// leftOver gives the least by which the sum of some of caps passes lacking, and false if none reaches it.
func leftOver(lacking share.Bytes, caps []share.Bytes) (least share.Bytes, possible bool) {
	if lacking <= 0 {
		return -lacking, true
	}
	const mostSums = 1024
	least = math.MaxInt64
	sums := []share.Bytes{0} // those that fall short
	for _, size := range caps {
		for _, sum := range sums {
			if sum += size; sum >= lacking {
				least = min(least, sum-lacking)
			} else {
				sums = append(sums, sum)
			}
		}
		slices.Sort(sums)
		if sums = slices.Compact(sums); len(sums) > mostSums {
			return 0, true
		}
	}
	return least, least < math.MaxInt64
}

// Refusal says in full why Next gave a request a reason to wait.
func (p *Plan) Refusal(w *Waiter, reason client.WaitReason) error {
	ask, user := w.Ask, w.Ask.Request.User
	switch reason {
	case client.WaitQuota:
		why := fmt.Sprintf("the quota of user %.64q is needed for an earlier request", user)
		if over := p.policy.overQuota(user, p.totals[user], p.totals[user].With(w.least), p.cards); over != nil {
			why = over()
		}
		return Refuse(client.CodeNoRoom, "%v is over a quota for now: %s. End another of the user's shares, or ask with wait.", ask.Owner, why)
	case client.WaitTurn:
		return Refuse(client.CodeNoRoom, "the free room is kept for a request that waits in the queue, so %v cannot have %v. "+
			"Ask with wait to take a turn, or see the queue with `gpu-shared status`.", ask.Owner, ask.Request.Memory)
	default:
		candidates, count, _ := narrow(ask, p.cards)
		return refusal(ask, count, candidates, p.policy)
	}
}

// Spares reports whether a running share may grow by that much without delaying a request in the plan.
func (p *Plan) Spares(was, next *share.Share) bool {
	for i, g := range next.GPUs {
		j := slices.IndexFunc(p.cards, func(c Card) bool { return c.UUID == g.UUID })
		memory, compute := g.Cap-was.GPUs[i].Cap, g.Compute-was.GPUs[i].Compute
		if j >= 0 && p.protections[j].by != nil && (memory > max(p.protections[j].memory, 0) || compute > max(p.protections[j].compute, 0)) {
			return false
		}
	}
	return true
}

// PlaceNow is Place within the user's quota, for a request that passes the queue.
func PlaceNow(ask client.Ask, cards []Card, total Total, policy Policy) ([]share.GPU, error) {
	gpus, err := Place(ask, cards, policy)
	least := gpus
	if client.CodeOf(err) == client.CodeNoRoom {
		least, _ = leastOf(ask, cards, policy)
	} else if err != nil {
		return nil, err
	}
	if over := policy.overQuota(ask.Request.User, total, total.With(least), cards); over != nil {
		return nil, &client.Error{
			Code: client.CodeNoRoom, Reason: client.WaitQuota,
			Message: fmt.Sprintf("%v is over a quota: %s. Ask for less, or end another of the user's shares.", ask.Owner, over()),
		}
	}
	return gpus, err
}
