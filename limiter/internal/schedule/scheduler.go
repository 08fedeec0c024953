package schedule

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// A caller may take this long to call again before later requests pass it. kubelet is slower.
	absentAfter, podAbsentAfter = 10 * time.Second, time.Minute
	// maxPassed is how many later requests of its priority may start before the oldest one does.
	maxPassed = 16
)

// Node is what a Scheduler plans for.
type Node struct {
	// State must not block. Sample brings what it gives up to date.
	State  func() State
	Sample func(context.Context)
	// Park starts to park all of some idle tenants, or reports that one of them cannot be.
	Park func(ids []share.ID, why string) bool
	// DropIfAbandoned has a request with no call open leave the line, if its caller has gone for good.
	DropIfAbandoned func(*Waiter)
}

// Scheduler is a node's one line. Room goes only to a waiter that has a call open, so never to a caller
// that has gone. It counts as booked from then on; the caller puts it in the store, and then leaves the line.
//
// Lock order: a store.Edit; Scheduler.mu; any lock that Node.State takes. mu is held over memory alone.
type Scheduler struct {
	// asked is for a call that waits for the next plan.
	changed, asked chan struct{}
	// While anyone waits, the cards are sampled at every tick: that finds the room that processes with
	// no share give up. The quick one is for a caller that is held for room that is on its way.
	tick, quickTick time.Duration

	mu       sync.Mutex
	waiters  []*Waiter // oldest first; guarded by mu
	promises int       // latest starts given so far; guarded by mu
	kept     []Kept    // of the last plan; guarded by mu
}

// New gives a Scheduler that decides nothing until Run.
func New() *Scheduler {
	return &Scheduler{changed: make(chan struct{}, 1), asked: make(chan struct{}, 1), tick: time.Second / 2, quickTick: 20 * time.Millisecond}
}

// Notify must follow each change to what Node.State gives, other than by Node.Sample.
func (s *Scheduler) Notify() {
	retry.Wake(s.changed)
}

// Join puts a waiter in the line. Leave must follow.
func (s *Scheduler) Join(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.decided, w.lastCall, w.decision = make(chan struct{}, 1), time.Now(), Decision{Waiter: w, Reason: client.WaitRoom}
	s.insert(w)
}

// insert needs s.mu.
func (s *Scheduler) insert(w *Waiter) {
	i := len(s.waiters)
	for i > 0 && w.Since.Before(s.waiters[i-1].Since) {
		i--
	}
	s.waiters = slices.Insert(s.waiters, i, w)
}

// Leave takes a waiter out of the line, and reports whether it was there. What it was granted is free again, unless the store has it by now.
func (s *Scheduler) Leave(w *Waiter) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	length := len(s.waiters)
	s.waiters = slices.DeleteFunc(s.waiters, func(other *Waiter) bool { return other == w })
	s.Notify()
	return len(s.waiters) < length
}

// Replace gives a waiter's place to next, and has its call end with an error. It reports false if the waiter no longer waits.
func (s *Scheduler) Replace(w, next *Waiter, why error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.Index(s.waiters, w)
	if i < 0 || w.granted != nil || w.err != nil {
		return false
	}
	next.decided, next.lastCall, next.first, next.passed = make(chan struct{}, 1), time.Now(), w.first, w.passed
	next.decision = Decision{Waiter: next, Reason: w.decision.Reason, Place: w.decision.Place, Queued: w.decision.Queued}
	s.waiters[i], w.err = next, why
	retry.Wake(w.decided)
	s.Notify()
	return true
}

// Return gives back what a waiter was granted, and keeps its place.
func (s *Scheduler) Return(w *Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.granted, w.decision.Start = nil, nil
	s.Notify()
}

// Cancel has the calls of some waiters end with an error, all before the next plan. It gives those that have been granted their room.
func (s *Scheduler) Cancel(why func(*Waiter) error, waiters ...*Waiter) (granted []*Waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, w := range waiters {
		if w.granted != nil {
			granted = append(granted, w)
		} else {
			w.err = why(w)
			retry.Wake(w.decided)
		}
	}
	s.Notify()
	return granted
}

// Try is a call that returns once a new plan has decided. A waiter that does not wait is held while its room is on its way.
// The decision has either Start or Why.
func (s *Scheduler) Try(ctx context.Context, w *Waiter) (Decision, error) {
	return s.call(ctx, w, true, nil)
}

// Await is a call that returns once the decision has Start, or after a time.
func (s *Scheduler) Await(ctx context.Context, w *Waiter, hold time.Duration) (Decision, error) {
	return s.call(ctx, w, false, time.After(hold))
}

func (s *Scheduler) call(ctx context.Context, w *Waiter, curious bool, due <-chan time.Time) (Decision, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.IsPod() && w.absent && w.err == nil && !slices.Contains(s.waiters, w) {
		s.insert(w) // it was dropped just as it asked again
	}
	// A call that only renews a wait needs no plan, or a long queue would be planned without end.
	if curious || w.absent || w.decision.Start != nil || !w.planned {
		retry.Wake(s.asked)
	}
	w.calling, w.curious, w.absent = true, curious, false
	for over := false; !over && w.granted == nil && w.err == nil && w.curious == curious; {
		s.mu.Unlock()
		select {
		case <-w.decided:
		case <-due:
			over = true
		case <-ctx.Done():
			over = true
		}
		s.mu.Lock()
	}
	d := w.decision
	if curious && !w.curious {
		d = w.refusal
	}
	w.calling, w.curious, w.lastCall = false, false, time.Now()
	err := cmp.Or(w.err, ctx.Err())
	if err != nil && w.granted != nil { // its caller has gone, but may leave it in the line
		w.granted = nil
		s.Notify()
	}
	d.Start = w.granted
	return d, err
}

// Last gives the last decision for a waiter.
func (s *Scheduler) Last(w *Waiter) Decision {
	s.mu.Lock()
	defer s.mu.Unlock()
	return w.decision
}

// Find gives a waiter for which match is true, or nil.
func (s *Scheduler) Find(match func(*Waiter) bool) *Waiter {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.waiters, match); i >= 0 {
		return s.waiters[i]
	}
	return nil
}

// Requests gives all that may wait, those too that are yet to be planned or have just been granted.
func (s *Scheduler) Requests() []*Waiter {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.waiters), func(w *Waiter) bool { return w.Class != Request || !w.Waits || w.err != nil })
}

// Queue gives the requests that wait, in their order, and Result.Kept. Both are as last planned.
func (s *Scheduler) Queue() (queue []Decision, kept []Kept) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, w := range s.waiters {
		if w.Class == Request && w.Waits && w.granted == nil && w.err == nil && w.decision.Place > 0 {
			queue = append(queue, w.decision)
		}
	}
	slices.SortFunc(queue, func(a, b Decision) int { return a.Place - b.Place })
	return queue, s.kept
}

// Kept gives Result.Kept as last planned, or nil if only shares that are to grow are in the line.
func (s *Scheduler) Kept() []Kept {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.ContainsFunc(s.waiters, func(w *Waiter) bool { return w.Class != Growth && !w.Ask.Request.Memory.Auto }) {
		return nil
	}
	if s.kept == nil {
		return []Kept{}
	}
	return s.kept
}

// Run plans after each change, until ctx ends. With nobody in the line, it sleeps.
func (s *Scheduler) Run(ctx context.Context, node Node) {
	var due <-chan time.Time
	sampled := make(chan struct{}, 1)
	sampling, pause, gathering := false, s.tick, time.Duration(0)
	for s.Notify(); ; {
		select {
		case <-ctx.Done():
			return
		case <-due:
			// A card that hangs must not hold up the plans.
			due, sampling = nil, true
			go func() { s.dropAbandoned(node); node.Sample(ctx); retry.Wake(sampled) }()
			continue
		case <-sampled:
			sampling = false
		case <-s.asked:
		case <-s.changed:
			// Each grant makes several changes in a row, and a long line is planned once for all of them.
			select {
			case <-s.asked:
			case <-time.After(gathering):
			}
		}
		next, waiting := s.step(node)
		gathering = time.Duration(waiting/200) * time.Millisecond
		if next > 0 && !sampling && (due == nil || next < pause) {
			due, pause = time.After(next), next
		}
	}
}

// step makes a plan and carries it out. It gives the time until the next sample, or 0 for none, and the length of the line.
func (s *Scheduler) step(node Node) (pause time.Duration, waiting int) {
	var parks []Decision
	select {
	case <-s.changed: // this plan will see it
	default:
	}
	s.mu.Lock()
	if s.kept, waiting = nil, len(s.waiters); waiting > 0 {
		parks, pause = s.apply(node.State())
	}
	s.mu.Unlock()
	for _, d := range parks {
		if !node.Park(d.Parks, fmt.Sprintf("it was idle, and %v needed room", d.Ask.Owner)) {
			s.Notify()
			break // the later ones may have counted on these
		}
	}
	return pause, waiting
}

// apply needs s.mu.
func (s *Scheduler) apply(state State) (parks []Decision, pause time.Duration) {
	for _, w := range s.waiters {
		patience := absentAfter
		if w.IsPod() {
			patience = podAbsentAfter
		}
		w.absent = w.err != nil || !w.calling && w.granted == nil && state.Now.Sub(w.lastCall) > patience
	}
	plan := Plan(state, s.waiters)
	s.kept, pause = plan.Kept, s.tick
	for _, w := range plan.KeptFor {
		w.first = true
	}
	for _, d := range plan.Decisions {
		w := d.Waiter
		w.decision, w.planned = d, true
		if d.LatestStart.IsZero() && !d.Coming && d.Start == nil {
			w.promised = 0
		} else if w.promised == 0 && !d.LatestStart.IsZero() {
			s.promises++
			w.promised = s.promises
		}
		switch {
		case d.Start != nil && w.calling:
			s.grant(w, d.Start)
		case w.curious && d.Coming && !w.Waits:
			pause = s.quickTick
		case w.curious:
			w.curious, w.refusal = false, d
			retry.Wake(w.decided)
		}
		if d.Parks != nil {
			parks = append(parks, d)
		}
	}
	return parks, pause
}

// grant needs s.mu.
func (s *Scheduler) grant(w *Waiter, gpus []share.GPU) {
	w.granted = gpus
	retry.Wake(w.decided)
	i := slices.IndexFunc(s.waiters, func(other *Waiter) bool {
		return other == w || other.Waits && other.rank() == w.rank() && !other.absent && other.granted == nil
	})
	if oldest := s.waiters[i]; oldest != w && w.Class == Request {
		oldest.passed++
		oldest.first = oldest.first || oldest.passed >= maxPassed
	}
}

// dropAbandoned takes out the requests whose callers have gone between two calls, and the pods that have stopped asking.
func (s *Scheduler) dropAbandoned(node Node) {
	s.mu.Lock()
	between := slices.DeleteFunc(slices.Clone(s.waiters), func(w *Waiter) bool { return w.calling || w.granted != nil || w.Class != Request })
	s.waiters = slices.DeleteFunc(s.waiters, func(w *Waiter) bool { return w.IsPod() && w.absent && !w.calling })
	s.mu.Unlock()
	for _, w := range between {
		node.DropIfAbandoned(w)
	}
}
