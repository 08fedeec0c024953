package allocator

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// forgetAfter is longer than kubelet leaves between two tries at a pod.
const forgetAfter = time.Minute

// queue is the allocations that found no room, the earliest first. Without it a stream
// of small pods, spread over the cards, would keep a large one waiting for ever.
type queue struct {
	mu      sync.Mutex
	waiters []waiter // guarded by mu
}

type waiter struct {
	client.Ask
	lastTried time.Time
}

// note records the outcome of an attempt.
func (q *queue) note(ask client.Ask, waits bool, now time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.waiters, func(w waiter) bool { return w.Owner == ask.Owner })
	switch {
	case waits && i < 0:
		q.waiters = append(q.waiters, waiter{ask, now})
	case waits:
		q.waiters[i].lastTried = now
	case i >= 0:
		q.waiters = slices.Delete(q.waiters, i, i+1)
	}
}

// awaited gives the UUIDs of the cards on which the first in the queue is nearest to fitting.
func (q *queue) awaited(asker share.Owner, cards []client.GPUStatus, now time.Time) []string {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiters = slices.DeleteFunc(q.waiters, func(w waiter) bool { return now.Sub(w.lastTried) > forgetAfter })
	if len(q.waiters) == 0 || q.waiters[0].Owner == asker {
		return nil
	}
	first := q.waiters[0].Request
	var uuids []string
	for _, card := range slices.SortedStableFunc(slices.Values(cards), func(a, b client.GPUStatus) int { return cmp.Compare(b.Free, a.Free) }) {
		if len(uuids) < first.GPUs && slices.Contains(first.Devices, card.UUID) && first.Memory.Of(card.Usable) <= card.Usable {
			uuids = append(uuids, card.UUID)
		}
	}
	return uuids
}
