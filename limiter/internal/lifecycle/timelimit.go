package lifecycle

import (
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// A tenant is warned when a tenth of its time is left, but no sooner than longestNotice before its end.
const longestNotice = 15 * time.Minute

// keepTime warns a tenant of its time limit, and then stops it. It returns when the tenant has ended.
func (l *Shares) keepTime(id share.ID) {
	for over := false; !over && l.ctx.Err() == nil; {
		t, unchanged, stop := l.Store.Watch(l.ctx, id)
		switch {
		case t == nil || t.Leaving():
			over = true
		case t.TimedOut:
			if _, err := l.terminate(t); err != nil && l.ctx.Err() == nil {
				l.LogOf(&t.Share).Error(err)
			}
		case !t.Live() || t.Share.TimeLimitSeconds == 0 || !t.Checkpoint.Since.IsZero():
			<-unchanged.Done()
		case retry.Sleep(unchanged, untilDue(t)):
			l.callTime(t)
		}
		stop()
	}
}

func untilDue(t *tenant.Tenant) time.Duration {
	due := t.Share.TimeLimit()
	if !t.Warned {
		due -= min(due/10, longestNotice)
	}
	return due - t.Ran(time.Now())
}

// callTime warns a tenant or marks it as timed out, unless it has changed meanwhile.
func (l *Shares) callTime(t *tenant.Tenant) {
	e, err := l.Store.Edit(l.ctx, t.Share.ID)
	if err != nil {
		return
	}
	defer e.Close()
	if e.Tenant != t {
		return
	}
	s, next := &t.Share, t.In(t.State)
	limit, left := share.FormatTime(s.TimeLimit()), s.TimeLimit()-t.Ran(time.Now())
	if left > 0 {
		next.Warned = true
		l.tell(t, client.EventWarning, fmt.Sprintf("%v (share %s) reaches its time-limit of %s in %s, and then gets SIGTERM; `gpu-shared set %[2]s --time-limit` can change that",
			s.Owner, s.ID, limit, share.FormatTime(max(left, time.Second))))
	} else {
		next.TimedOut, next.Restarts = true, false // its room is not kept for its next start
		l.tell(t, client.EventTimeLimit, fmt.Sprintf("%v (share %s) has reached its time-limit of %s, and is being stopped", s.Owner, s.ID, limit))
		if e.Save(next) == nil {
			return
		}
	}
	_ = e.Move(next) // a live share may always stay in its state
}

// tell records an event, and writes it to the tenant's stderr. An exec prints its share's events itself.
func (l *Shares) tell(t *tenant.Tenant, kind client.EventKind, message string) {
	l.Report(client.Event{Kind: kind, Share: t.Share.ID, Owner: t.Share.Owner, Message: message})
	var readers []proc.ID
	if t.Share.Owner.Kind == share.KindProcess {
		readers = append(readers, t.Caller)
	}
	for _, b := range t.Bindings {
		readers = append(readers, b.Init)
	}
	for _, id := range readers {
		if p, err := id.Open(); err == nil {
			p.Tell("gpu-shared: "+message, 100*time.Millisecond)
			p.Close()
		}
	}
}
