package schedule

import (
	"cmp"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Class is a waiter's part of the line. The lower go first.
type Class int

// The classes.
const (
	Wake    Class = iota // a parked tenant that has called
	Placed               // another scheduler has chosen this node for it, and it cannot wait
	Request              // a request or a pod
	Growth               // a `set`, or an auto share that allocates
)

// Waiter is whatever needs room. Its ID is that of the share that it has, or is to have.
type Waiter struct {
	ledger.Queued
	Class Class
	// Waits means that it stays in the line when no room is on its way.
	Waits bool
	// GPUs is what a Wake or a Growth is to book.
	GPUs []share.GPU
	// Images is what a Wake held on each of GPUs.
	Images []share.Bytes

	reach admit.Reach
	standing
}

// standing is what the Scheduler knows of a waiter. Scheduler.mu guards it.
type standing struct {
	// absent means that its caller has stopped calling.
	absent bool
	// granted is room that it has been given, and that the store may not show yet.
	granted []share.GPU
	// first puts it first among those of its priority. Order by use alone would let the
	// users who hold less take, for ever, the room that had been gathering for it.
	first bool
	// promised puts it before even those, once it has been given a latest start. It counts from 1, in the order of the promises.
	promised int
	// passed counts the later requests that have started while it was the oldest.
	passed int
	// curious means that a call waits to hear in full why it cannot start.
	curious bool

	calling, planned bool
	lastCall         time.Time
	decision         Decision
	refusal          Decision      // for a curious call; a later plan may come before that reads it
	err              error         // why it was cancelled
	decided          chan struct{} // has a token when a call should look at the above
}

// NewRequest refuses a complete request that could never be granted, however long it waited.
func NewRequest(r ledger.Queued, cards []admit.Card, policy admit.Policy) (*Waiter, error) {
	w := &Waiter{Queued: r, Class: Request}
	switch kind, wait := r.Ask.Owner.Kind, r.Ask.Request.Wait; {
	case len(r.Ask.Exact) > 0, admit.InPod(r.Ask) && kind != share.KindAllotment && kind != share.KindPod:
		w.Class = Placed
	case admit.InPod(r.Ask):
		w.Waits = kind == share.KindAllotment
	default:
		w.Waits = wait != nil && *wait > 0
	}
	var err error
	w.reach, err = admit.ReachOf(r.Ask, cards, policy)
	return w, err
}

// NewWake gives the waiter of a parked tenant, which must come back to the cards that it left.
func NewWake(s *share.Share, away ledger.Checkpoint, called time.Time) *Waiter {
	w := forShare(s, Wake, called)
	w.Waits = true
	for _, g := range s.GPUs {
		w.Images = append(w.Images, min(away.Size(g.UUID), s.Most(g.UUID)))
	}
	return w
}

// NewGrowth gives the waiter of a running share that is to become next.
func NewGrowth(next *share.Share, now time.Time) *Waiter {
	return forShare(next, Growth, now)
}

func forShare(s *share.Share, class Class, since time.Time) *Waiter {
	ask := client.Ask{Owner: s.Owner, Request: share.Request{User: s.User, Priority: s.Priority}}
	return &Waiter{Queued: ledger.Queued{ID: s.ID, Ask: ask, Since: since}, Class: class, GPUs: s.GPUs}
}

// IsPod reports whether it is a pod that keeps its place between kubelet's tries.
func (w *Waiter) IsPod() bool {
	return w.Class == Request && w.Ask.Owner.Kind == share.KindAllotment
}

// Until gives when it gives up, or zero if it never does.
func (w *Waiter) Until() time.Time {
	if wait := w.Ask.Request.Wait; wait != nil && *wait != share.Forever && !w.IsPod() {
		return w.Since.Add(*wait)
	}
	return time.Time{}
}

func (w *Waiter) user() string {
	return w.Ask.Request.User
}

// rank is lower for those that go first: by class, by a pod's priority, and by the request's.
func (w *Waiter) rank() int64 {
	return int64(w.Class)<<40 - int64(w.Ask.PodPriority)<<4 - 4*int64(w.Ask.Request.Priority.Rank())
}

// inOrder sorts waiters, which come oldest first: by rank, then by which user holds least, then by
// age. A user counts as holding what the same user's earlier requests ask for, so users take turns.
func inOrder(waiters []*Waiter, totals map[string]admit.Total) []Decision {
	type turn struct {
		rank          int64
		held          share.Bytes
		promised, age int
	}
	byTurn := func(a, b turn) int {
		if a.rank != b.rank {
			return cmp.Compare(a.rank, b.rank)
		}
		return cmp.Or(a.promised-b.promised, cmp.Compare(a.held, b.held), a.age-b.age)
	}
	turns := make([]turn, len(waiters))
	for i, w := range waiters {
		turns[i] = turn{rank: w.rank(), age: i}
		if w.promised > 0 {
			turns[i].rank, turns[i].promised = turns[i].rank-2, w.promised
		} else if w.first {
			turns[i].rank--
		}
	}
	slices.SortFunc(turns, byTurn)
	ahead := map[string]share.Bytes{}
	for i, t := range turns {
		w := waiters[t.age]
		if w.Class == Request && !w.first && w.promised == 0 {
			turns[i].held = totals[w.user()].Memory + ahead[w.user()]
		}
		ahead[w.user()] += admit.Total{}.With(w.reach.Least).Memory
	}
	slices.SortFunc(turns, byTurn)
	decisions := make([]Decision, len(turns))
	for i, t := range turns {
		decisions[i] = Decision{Waiter: waiters[t.age]}
	}
	return decisions
}
