package allocator

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// forgetAfter is longer than kubelet leaves between two tries at a pod.
const forgetAfter = time.Minute

// queue is the allocations that could not start, by their pods' priority and then by age. Without it a
// stream of small pods would keep a large one waiting for ever.
type queue struct {
	mu      sync.Mutex
	waiters []waiter // guarded by mu
}

type waiter struct {
	client.Ask
	pod              *core.Pod
	reason           client.WaitReason
	since, lastTried time.Time
	// nominated are the cards from which pods were evicted for it, and planned when that was last considered.
	nominated []string
	planned   time.Time
}

func priorityOf(pod *core.Pod) int32 {
	return *cmp.Or(pod.Spec.Priority, new(int32))
}

// get gives a pod's place as it stands, or a new one.
func (q *queue) get(ask client.Ask, pod *core.Pod, now time.Time) waiter {
	q.mu.Lock()
	defer q.mu.Unlock()
	if i := slices.IndexFunc(q.waiters, func(w waiter) bool { return w.Owner == ask.Owner }); i >= 0 {
		return q.waiters[i]
	}
	return waiter{Ask: ask, pod: pod, since: now}
}

// note records the outcome of an attempt. With no reason, the pod waits no longer.
func (q *queue) note(w waiter, now time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiters = slices.DeleteFunc(q.waiters, func(other waiter) bool { return other.Owner == w.Owner })
	if w.lastTried = now; w.reason != "" {
		q.waiters = append(q.waiters, w)
		slices.SortStableFunc(q.waiters, inTurn)
	}
}

func inTurn(a, b waiter) int {
	return cmp.Or(cmp.Compare(priorityOf(b.pod), priorityOf(a.pod)), a.since.Compare(b.since))
}

// list gives those that still wait.
func (q *queue) list(now time.Time, waits func(*core.Pod) bool) []waiter {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiters = slices.DeleteFunc(q.waiters, func(w waiter) bool { return now.Sub(w.lastTried) > forgetAfter || !waits(w.pod) })
	return slices.Clone(q.waiters)
}

// awaited gives the UUIDs of the cards on which a waiter is nearest to fitting.
func (w waiter) awaited(cards []client.GPUStatus) (uuids []string) {
	if w.nominated != nil {
		return w.nominated
	}
	r := w.Request
	for _, card := range slices.SortedStableFunc(slices.Values(cards), func(a, b client.GPUStatus) int { return cmp.Compare(b.Free, a.Free) }) {
		if len(uuids) < r.GPUs && slices.Contains(r.Devices, card.UUID) && r.Memory.Of(card.Usable) <= card.Usable {
			uuids = append(uuids, card.UUID)
		}
	}
	return uuids
}

// turn is what those before a pod leave it.
type turn struct {
	// cards have as Free what is left, which may be below 0.
	cards []client.GPUStatus
	// allowed are those that it may use, and preferred those of them that it can use without delaying anyone.
	allowed, preferred []string
}

// turnOf keeps room for the pods of higher priority, and for those that pods were evicted for. A pod
// may pass others of its own priority, but avoids the cards that the first of them waits for.
func turnOf(me waiter, line []waiter, cards []client.GPUStatus) turn {
	t, kept := turn{cards: slices.Clone(cards)}, map[string]bool{}
	var avoided []string
	for _, w := range line {
		switch {
		case w.Owner == me.Owner || inTurn(w, me) > 0 || w.reason == client.WaitQuota:
		case priorityOf(w.pod) > priorityOf(me.pod) || w.nominated != nil:
			for _, uuid := range w.awaited(t.cards) {
				if i := slices.IndexFunc(t.cards, func(c client.GPUStatus) bool { return c.UUID == uuid }); i >= 0 {
					t.cards[i].Free, kept[uuid] = t.cards[i].Free-w.Request.Memory.Of(t.cards[i].Usable), true
				}
			}
		case avoided == nil:
			avoided = w.awaited(t.cards)
		}
	}
	for _, card := range t.cards {
		fits := card.Free >= me.Request.Memory.Of(card.Usable)
		if slices.Contains(me.Request.Devices, card.UUID) && (fits || !kept[card.UUID]) {
			if t.allowed = append(t.allowed, card.UUID); fits && avoided != nil && !slices.Contains(avoided, card.UUID) {
				t.preferred = append(t.preferred, card.UUID)
			}
		}
	}
	return t
}

func (a *Allocator) line() []waiter {
	return a.waiting.list(time.Now(), func(pod *core.Pod) bool {
		now := a.Node.Current(pod)
		return now != nil && now.DeletionTimestamp == nil
	})
}

// ShowWaiting keeps the daemon's status up to date with the pods that wait, until ctx ends.
func (a *Allocator) ShowWaiting(ctx context.Context) {
	const most = 110 // kubelet's default number of pods, which fits one call
	shown := false
	retry.Until(ctx, time.Second, func() bool {
		var pods []client.Waiter
		for _, w := range a.line() {
			w.Request.Devices = nil
			id := sha256.Sum256([]byte(w.Owner.ID))
			pods = append(pods, client.Waiter{ID: share.ID(fmt.Sprintf("%x", id[:6])), Owner: w.Owner, User: w.Namespace, Request: w.Request, Since: w.since, Reason: w.reason})
		}
		if len(pods) > 0 || shown {
			shown = len(pods) > 0
			_ = a.Daemon.ShowWaitingPods(ctx, pods[:min(len(pods), most)]) // the daemon forgets them by itself
		}
		return false
	})
}
