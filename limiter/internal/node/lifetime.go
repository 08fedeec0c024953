package node

import (
	"context"
	"errors"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// bindWithin is how long a share waits for its container, if whoever asked lives on.
	bindWithin = 5 * time.Minute

	firstRecheck = 10 * time.Millisecond
	lastRecheck  = time.Second
)

// keep ends a share when its time comes, with no help from any hook. It
// replaces the share's last keeper, and needs n.mu.
func (n *Node) keep(t *tenant.Tenant) {
	if stop := n.keepers[t.Share.ID]; stop != nil {
		stop()
	}
	ctx, stop := context.WithCancel(n.ctx)
	n.keepers[t.Share.ID] = stop
	switch {
	case t.Held():
	case t.Bound():
		go n.keepBound(ctx, t)
	default:
		go n.keepUnbound(ctx, t)
	}
}

func (n *Node) keepUnbound(ctx context.Context, t *tenant.Tenant) {
	waiting, stop := context.WithDeadline(ctx, t.Share.Created.Add(bindWithin))
	defer stop()
	if t.Detached || t.Caller.Wait(waiting) != nil {
		<-waiting.Done()
	}
	if ctx.Err() == nil {
		n.end(t, "its container was never created")
	}
}

func (n *Node) keepBound(ctx context.Context, t *tenant.Tenant) {
	t.Await(ctx)
	for delay := firstRecheck; ctx.Err() == nil; delay = min(2*delay, lastRecheck) {
		if t.Gone(proc.ID{}) && n.vacant(t) {
			n.end(t, "its processes have gone")
			return
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		}
	}
}

// vacant reports whether no process draws on a share. It must not be called under n.mu.
func (n *Node) vacant(t *tenant.Tenant) bool {
	if t.Share.Owner.Kind != share.KindExec {
		return allEmpty(t.Bindings)
	}
	// An exec that is killed leaves orphans, which only the watchers still know.
	n.refresh()
	for _, g := range t.Share.GPUs {
		if use, watched := n.use(t.Share.ID, g.UUID); watched && use.Processes > 0 {
			return false
		}
	}
	return true
}

func allEmpty(bindings []ledger.Binding) bool {
	for _, b := range bindings {
		if !b.Cgroup.Empty() {
			return false
		}
	}
	return true
}

// Release ends a share that nothing draws on, and leaves any other.
func (n *Node) Release(caller Caller, id share.ID) error {
	t := n.tenants.Load().Get(id)
	if t == nil {
		return nil
	}
	if err := mayChange(caller, t); err != nil {
		return err
	}
	if t.Gone(caller.Process) && n.vacant(t) {
		n.end(t, "it was released")
	}
	return nil
}

// end does nothing if the share has changed since t was read: the reason may no
// longer hold, and the change has its own keeper.
func (n *Node) end(t *tenant.Tenant, why string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	id := t.Share.ID
	if n.tenants.Load().Get(id) != t || n.ctx.Err() != nil {
		return
	}
	n.keepers[id]()
	delete(n.keepers, id)
	t.Pages.Close()
	// What cannot be removed now is found and removed at the next start.
	if err := errors.Join(n.ledger.Remove(id), pages.Remove(n.shareDir(id))); err != nil {
		n.log(&t.Share).WithError(err).Error("some of its files are left")
	}
	n.tenants.Store(n.tenants.Load().Without(id))
	n.wake()
	if t.Share.Partitioned() {
		n.reclaimSoon()
	}
	n.log(&t.Share).Info("ended: " + why)
}
