package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Recover gives the shares in the ledger whose tenants still run, and clears away the
// rest and whatever a crash left half made. It comes before the store is loaded.
func (l *Shares) Recover(records *ledger.Ledger, boot string, userOf func(ledger.Record) string) ([]*tenant.Tenant, error) {
	dir := layout.SharesDir(l.StateDir)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o711)); err != nil {
		return nil, err
	}
	all, torn, err := records.Load()
	if err != nil {
		return nil, err
	}
	for _, path := range torn {
		l.Report(client.Event{
			Kind: client.EventLostShare,
			Message: fmt.Sprintf("the record %q is damaged. If its tenant runs, it keeps its cap but is not watched, "+
				"and counts as having no share; restart it", path),
		})
	}

	var live []*tenant.Tenant
	usage := records.LoadUsage()
	for _, r := range all {
		if r.Share.User == "" { // from the first release
			r.Share.User = userOf(r)
		}
		l.Cards.Carry(&r.Share, usage[r.Share.ID])
		t := recovered(r, boot)
		if ran := (&tenant.Tenant{Record: r}); ran.Bound() && hasHistory(ran) && (t == nil || t.Leaving()) {
			l.History.Add(l.recordOf(ran))
		}
		if t != nil {
			l.reopen(t)
			live = append(live, t)
		} else if err := records.Remove(r.Share.ID); err != nil {
			l.LogOf(&r.Share).WithError(err).Error("its record is left")
		}
	}

	// The tenant of a damaged record may still run, and its new processes need the folder.
	known := tenant.NewSet(live...)
	folders, err := os.ReadDir(dir)
	for _, folder := range folders {
		if id := share.ID(folder.Name()); known.Get(id) == nil && !records.Damaged(id) {
			if err := pages.Remove(l.Dir(id)); err != nil {
				l.Log.WithError(err).Error("the pages of an ended share are left")
			}
		}
	}
	return live, err
}

// recovered gives a record's share in the state that it is in now, or nil if it has ended.
// The memory of one that ended while the daemon was away counts as that of processes with no share.
func recovered(r ledger.Record, boot string) *tenant.Tenant {
	t := &tenant.Tenant{Record: r, Pages: new(pages.Pages)}
	switch {
	case r.Boot != boot:
		return nil
	case !t.Bound() && (r.LastsUntilReleased() || r.Detached || !r.Caller.Gone()):
		t.State = client.StateBooked
	case !t.Bound():
		return nil
	case r.LastsUntilReleased() || !t.Gone(proc.ID{}):
		t.State = cmp.Or(r.Checkpoint.State, client.StateRunning)
	case r.Restarts:
		t.State = client.StateRestarting
	default:
		return nil
	}
	return t
}

func (l *Shares) reopen(t *tenant.Tenant) {
	if t.Share.Partitioned() {
		return
	}
	p, err := pages.Open(l.Dir(t.Share.ID), len(t.Share.GPUs))
	if err != nil {
		l.LogOf(&t.Share).WithError(err).Warn("its pages are lost; it stays booked and watched, and its library goes by estimates")
		return
	}
	t.Pages = p
	for i, g := range t.Share.GPUs {
		p.SetCap(i, g.Cap, t.Share.Reach(i)) // a crash may have cut a change short
	}
}

// Run follows the recovered shares, and all later ones, until ctx ends.
func (l *Shares) Run(ctx context.Context) {
	l.ctx = ctx
	for _, t := range l.Store.Tenants().All() {
		go func() {
			if e, err := l.Store.Edit(ctx, t.Share.ID); err == nil {
				if err := l.RenewDriverLimits(ctx, e); err != nil {
					l.LogOf(&t.Share).WithError(err).Warn("the driver did not take the cap")
				}
				e.Close()
			}
			l.follow(t.Share.ID)
		}()
	}
	l.Partitions.Reclaim()
}
