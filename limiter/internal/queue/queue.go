// Package queue keeps the requests that wait for room, and wakes each when its turn has come.
//
// Only the call that a waiting caller has open ever books its share, so room never goes to a
// caller that has gone. A call is answered after a while with its place, and is then made again.
//
// Queue.mu is taken under the store's lock, and like it is held over memory alone.
package queue

import (
	"context"
	"slices"
	"sync"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	maxLength = 2048
	// maxPerUser is for the processes of one user other than root. It leaves some of the user's connections for those that run.
	maxPerUser = 256
	// absentAfter is how long a caller may take to call again before later requests pass it.
	absentAfter = 10 * time.Second
	// tick finds the room that processes with no share give up, and callers that have gone.
	tick = time.Second / 2
)

// Options join a queue to its node.
type Options struct {
	Ledger  *ledger.Ledger
	Boot    string
	Policy  admit.Policy
	Tenants func() *tenant.Set
	// Rooms must not block. Sample brings what it gives up to date.
	Rooms  func(*tenant.Set) []admit.Card
	Sample func(context.Context)
}

// Queue is the waiting requests of one node.
type Queue struct {
	Options
	wake chan struct{}

	mu      sync.Mutex
	entries map[*admit.Waiter]*Entry // guarded by mu
	order   []*admit.Waiter          // as last planned; guarded by mu
}

// Entry is a request, in the queue or about to try its luck without it.
type Entry struct {
	ledger.Queued
	waiter *admit.Waiter
	// Turn has a token when the request may be able to start, or has been cancelled.
	Turn chan struct{}

	// The rest is guarded by Queue.mu.
	calls     int
	lastCall  time.Time
	place     int
	reason    client.WaitReason
	cancelled error
}

// New gives an empty queue.
func New(options Options) *Queue {
	return &Queue{Options: options, wake: make(chan struct{}, 1), entries: map[*admit.Waiter]*Entry{}}
}

// Recover takes up the requests that waited when the last daemon ended. It comes before any other call but Wake.
func (q *Queue) Recover(ctx context.Context) error {
	records, err := q.Ledger.LoadQueued(q.Boot)
	if len(records) > 0 {
		q.Sample(ctx)
	}
	for _, r := range records {
		if e, err := q.NewEntry(r, q.Rooms(q.Tenants())); err == nil {
			q.entries[e.waiter], q.order = e, append(q.order, e.waiter)
		} else {
			_ = q.Ledger.RemoveQueued(r.ID) // the config has changed, and its caller is told why when it calls again
		}
	}
	return err
}

// NewEntry refuses a request that could never be granted.
func (q *Queue) NewEntry(r ledger.Queued, rooms []admit.Card) (*Entry, error) {
	waiter, err := admit.NewWaiter(r.Ask, r.Since, rooms, q.Policy)
	return &Entry{Queued: r, waiter: waiter, Turn: make(chan struct{}, 1), lastCall: time.Now(), reason: client.WaitRoom}, err
}

// Join puts a request in the queue, with a call open.
func (q *Queue) Join(e *Entry) error {
	e.Boot = q.Boot
	if err := q.Ledger.PutQueued(e.Queued); err != nil {
		return err
	}
	err := q.add(e)
	if err != nil {
		_ = q.Ledger.RemoveQueued(e.ID) // the next daemon drops a record whose caller has gone
	}
	return err
}

func (q *Queue) add(e *Entry) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	own := 0
	for _, other := range q.entries {
		if other.UID == e.UID && e.UID != 0 {
			own++
		}
	}
	if own >= maxPerUser || len(q.entries) >= maxLength {
		return admit.Refuse(client.CodeNoRoom, "the queue is full: it holds %d requests, and %d from one user other than root. "+
			"Start fewer at a time, as with `xargs -P`", maxLength, maxPerUser)
	}
	e.calls, q.entries[e.waiter], q.order = 1, e, append(q.order, e.waiter)
	q.Wake()
	return nil
}

// Resume opens a call of a request that is in the queue. It gives nil if there is none.
func (q *Queue) Resume(caller proc.ID, owner share.Owner) *Entry {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, e := range q.entries {
		if e.Caller == caller && e.Ask.Owner.Kind == owner.Kind && e.Ask.Owner.ID == owner.ID {
			if e.absent() {
				q.Wake()
			}
			e.calls++
			return e
		}
	}
	return nil
}

// Pause closes a call, and keeps the request's place for the next.
func (q *Queue) Pause(e *Entry) {
	q.mu.Lock()
	defer q.mu.Unlock()
	e.calls, e.lastCall = e.calls-1, time.Now()
}

// Leave takes a request out of the queue for good.
func (q *Queue) Leave(e *Entry) {
	q.mu.Lock()
	q.drop(e)
	q.mu.Unlock()
	q.Wake()
	_ = q.Ledger.RemoveQueued(e.ID) // the next daemon drops a record whose caller has gone
}

// drop needs q.mu.
func (q *Queue) drop(e *Entry) {
	delete(q.entries, e.waiter)
	q.order = slices.DeleteFunc(q.order, func(w *admit.Waiter) bool { return w == e.waiter })
}

// Cancel has a request's caller refused with that error.
func (q *Queue) Cancel(e *Entry, why error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	e.cancelled = why
	e.signal()
	q.Wake()
}

func (e *Entry) signal() {
	select {
	case e.Turn <- struct{}{}:
	default:
	}
}

// absent needs Queue.mu.
func (e *Entry) absent() bool {
	return e.cancelled != nil || e.calls == 0 && time.Since(e.lastCall) > absentAfter
}

// plan goes down the queue until it reaches last, which may be nil, or not in the queue yet. It needs q.mu.
func (q *Queue) plan(tenants *tenant.Set, rooms []admit.Card, last *Entry) (plan *admit.Plan, gpus []share.GPU) {
	totals := admit.Totals(tenants)
	order := q.order
	if last != nil && q.entries[last.waiter] == nil {
		order = append(slices.Clone(order), last.waiter)
	}
	admit.Order(order, totals)
	plan = admit.NewPlan(rooms, totals, q.Policy)
	for i, w := range order {
		e := q.entries[w]
		if e == nil {
			e = last
		}
		if e.place = i + 1; e.absent() {
			e.reason = client.WaitCaller
		} else if gpus, e.reason = plan.Next(w); e == last {
			return plan, gpus
		} else if gpus != nil {
			e.reason = client.WaitTurn
			e.signal()
		}
	}
	return plan, nil
}

// Place gives the share that a request may have now, or why it must wait. The caller holds the
// store's lock. If it books the share, it calls Started before it lets go of that.
func (q *Queue) Place(e *Entry, tenants *tenant.Set, rooms []admit.Card) ([]share.GPU, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if e.cancelled != nil {
		return nil, e.cancelled
	}
	plan, gpus := q.plan(tenants, rooms, e)
	if gpus == nil {
		return nil, plan.Refusal(e.waiter, e.reason)
	}
	return gpus, nil
}

// Started takes a request out of the order. Its record stays until Leave, so that
// it keeps its place if the daemon dies before the caller has its share.
func (q *Queue) Started(e *Entry) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.drop(e)
	admit.Started(e.waiter, slices.DeleteFunc(slices.Clone(q.order), func(w *admit.Waiter) bool {
		return q.entries[w].reason == client.WaitCaller
	}))
}

// Spares reports whether a share, which is among tenants as it was, may grow without delaying a request that waits.
func (q *Queue) Spares(was, next *share.Share, tenants *tenant.Set) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	plan, _ := q.plan(tenants, q.Rooms(tenants), nil)
	return plan.Spares(was, next)
}

// Wake must follow each change to the tenants.
func (q *Queue) Wake() {
	select {
	case q.wake <- struct{}{}:
	default:
	}
}

// Run wakes the requests whose turn has come, until ctx ends. With none waiting, it sleeps.
func (q *Queue) Run(ctx context.Context) {
	var due <-chan time.Time
	for q.Wake(); ; {
		select {
		case <-ctx.Done():
			return
		case <-q.wake:
		case <-due:
			due = nil
			q.dropGone()
			q.Sample(ctx)
		}
		if len(q.Entries()) > 0 && due == nil {
			due = time.After(tick)
		}
	}
}

// dropGone takes out the requests whose callers ended between two calls.
func (q *Queue) dropGone() {
	var between []*Entry
	q.mu.Lock()
	for _, e := range q.entries {
		if e.calls == 0 {
			between = append(between, e)
		}
	}
	q.mu.Unlock()
	for _, e := range between {
		if e.Caller.Gone() {
			q.Leave(e)
		}
	}
}

// Entries plans the queue anew, and gives it in its order.
func (q *Queue) Entries() []*Entry {
	q.mu.Lock()
	defer q.mu.Unlock()
	entries := make([]*Entry, 0, len(q.order))
	if len(q.order) > 0 {
		tenants := q.Tenants()
		q.plan(tenants, q.Rooms(tenants), nil)
	}
	for _, w := range q.order {
		if e := q.entries[w]; e.cancelled == nil {
			entries = append(entries, e)
		}
	}
	return entries
}

// Until gives when a request gives up, or zero if it never does.
func (e *Entry) Until() time.Time {
	if wait := *e.Ask.Request.Wait; wait != share.Forever {
		return e.Since.Add(wait)
	}
	return time.Time{}
}

// Status gives a request as it was last planned, and the length of the queue.
func (q *Queue) Status(e *Entry) (w client.Waiter, length int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	request := e.Ask.Request
	request.Name, request.User = "", ""
	return client.Waiter{
		ID: e.ID, Owner: e.Ask.Owner, User: e.Ask.Request.User, Request: request,
		Since: e.Since, Until: e.Until(), Place: e.place, Reason: e.reason,
	}, max(len(q.order), e.place)
}
