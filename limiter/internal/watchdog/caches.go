package watchdog

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/borrow"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
)

// askAgain is how long a borrower that has answered is left alone while another still wants more.
const askAgain = time.Second

// cacheRequest is a borrower's being asked for the memory that it only caches.
type cacheRequest struct {
	serial   uint32
	asked    time.Time // zero if it is not being asked
	answered time.Time
	// pending is what it had yet to answer at the last round.
	pending pendingAnswers
}

// pendingAnswers says which decisions must wait for borrowers that may yet give memory back.
type pendingAnswers struct {
	beforeKill bool
	// A process that itself waits for memory holds its allocator's lock, and can answer only
	// once it is refused. So a refusal does not wait for it.
	beforeRefusal bool
}

// askForCaches asks the borrowers whose memory is wanted. An answer counts from the round after
// the one that finds it, since only then does NVML's listing show what was given back.
func (w *Watcher) askForCaches(card borrow.Card, tenants []borrow.Tenant, now time.Time) (pending pendingAnswers) {
	wanted, byOwner := borrow.Wanted(card, tenants)
	for i, m := range w.granted {
		r := &m.cacheRequest
		if stale := !r.answered.IsZero() && now.Sub(r.answered) > askAgain; !wanted[i] || stale && !byOwner {
			*r = cacheRequest{}
		}
		if !wanted[i] {
			continue
		}
		if r.asked.IsZero() {
			*r = cacheRequest{serial: m.pages.AskToTrim(m.gpu), asked: now, pending: pendingAnswers{true, true}}
		} else if byOwner || r.answered.IsZero() {
			m.pages.AskToTrim(m.gpu)
		}
		pending.beforeKill = pending.beforeKill || r.pending.beforeKill
		pending.beforeRefusal = pending.beforeRefusal || r.pending.beforeRefusal
		if r.pending = w.stillPending(m, now); !r.pending.beforeKill && r.answered.IsZero() {
			r.answered = now
		}
	}
	return pending
}

func (w *Watcher) stillPending(m *meter, now time.Time) (pending pendingAnswers) {
	if m.tenant.Checkpoint.State != "" || now.Sub(m.cacheRequest.asked) > pages.TrimTimeout {
		return pending
	}
	w.lending.accounts = w.reader.Accounts(w.lending.accounts[:0], m.pages, m.gpu)
	for _, a := range w.lending.accounts {
		if m.pages.Trimming(a, m.cacheRequest.serial) {
			pending.beforeKill = true
			pending.beforeRefusal = pending.beforeRefusal || a.Want == 0
		}
	}
	return pending
}
