package lifecycle

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// stopGrace is how long a tenant has between SIGTERM and SIGKILL, as under `docker stop`.
const stopGrace = 10 * time.Second

// Stop ends a share's processes, and reports whether that took SIGKILL. It calls starting first,
// unless it refuses. Once it has, it goes on even if ctx ends.
func (l *Shares) Stop(ctx context.Context, id share.ID, starting func()) (killed bool, err error) {
	e, err := l.Store.Edit(ctx, id)
	if err != nil {
		return false, admit.Refuse(client.CodeNotFound, "share %s: %v; see `gpu-shared status`", id, err)
	}
	t := e.Tenant
	switch owner := t.Share.Owner; {
	case t.InPod || t.SharedByPod():
		err = admit.Refuse(client.CodeInvalid, "Kubernetes runs %v, and would start it again; use `kubectl delete pod`", owner)
	case t.Restarts:
		err = admit.Refuse(client.CodeInvalid, "%v has a restart policy, so Docker would start it again; use `docker stop`", owner)
	case t.State == client.StateBooked:
		starting()
		l.End(e, "it was stopped")
	case t.Live():
		starting()
		next := t.In(t.State)
		next.Stopped = true
		err = e.Move(next)
	}
	e.Close()
	if err != nil || !t.Live() {
		return false, err
	}
	return l.terminate(t)
}

func (l *Shares) terminate(t *tenant.Tenant) (killed bool, err error) {
	id := t.Share.ID
	inside := func(pid int) bool { return l.Store.Tenants().Of(pid) == id }
	ended := func() bool { now := l.Store.Tenants().Get(id); return now == nil || now.Leaving() }
	if t.Share.Owner.Kind.OnHost() {
		proc.SignalAll(unix.SIGTERM, inside)
		proc.SignalAll(unix.SIGCONT, inside)
		t.Caller.Signal(unix.SIGCONT)
	}
	for _, b := range t.Bindings {
		b.Init.Signal(unix.SIGTERM)
	}
	if retry.For(l.ctx, stopGrace, fastPoll, ended) {
		return false, nil
	}
	if l.ctx.Err() != nil || !retry.For(l.ctx, stopGrace, 5*fastPoll, func() bool { proc.SignalAll(unix.SIGKILL, inside); return ended() }) {
		return true, admit.Refuse(client.CodeInternal, "%v has not ended. If it is paused, unpause it; if it is stuck in the driver, see `dmesg`", t.Share.Owner)
	}
	return true, nil
}
