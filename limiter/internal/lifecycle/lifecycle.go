// Package lifecycle takes a share from its booking to its end: it makes its pages or
// its partition, binds it to its containers, ends it, and recovers it after a restart.
//
// Each share has a goroutine that waits for its next move, so a share ends with no
// help from any hook.
package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/partition"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// bindTimeout is how long a share waits for its container, if whoever asked lives on.
	bindTimeout = 5 * time.Minute
	// DrainTimeout is how long a share waits for the driver to free its memory. What is
	// still held after that counts as that of processes with no share.
	DrainTimeout = watchdog.MaxReturnTime
	// blindDrainTime stands in for that wait where NVML cannot tell.
	blindDrainTime = 3 * time.Second

	// A change that is due is looked for often at first, and then seldom.
	fastPoll, fastPollTime, slowPoll = 10 * time.Millisecond, time.Second, 250 * time.Millisecond
)

// Shares moves the node's shares from state to state.
type Shares struct {
	Store      *store.Store
	Cards      cards.Cards
	Partitions *partition.Partitions
	History    *history.Writer
	StateDir   string
	// Standalone is for a node that lives inside one exec.
	Standalone bool
	Report     func(client.Event)
	Log        logrus.FieldLogger

	ctx context.Context // ends when the node closes
}

// Dir gives the folder of a share's pages.
func (l *Shares) Dir(id share.ID) string {
	return filepath.Join(layout.SharesDir(l.StateDir), string(id))
}

// LogOf gives the log for lines about one share.
func (l *Shares) LogOf(s *share.Share) logrus.FieldLogger {
	return l.Log.WithFields(logrus.Fields{"share": s.ID, "owner": s.Owner.String()})
}

// Prepare makes the pages or the partition of a share that was just added, has deliver
// make its edits, and writes it to the ledger. If any of that fails, the share ends.
func (l *Shares) Prepare(ctx context.Context, e *store.Edit, deliver func(*tenant.Tenant) error) (err error) {
	next := e.In(client.StateBooked)
	if next.Bound() {
		next.State = client.StateRunning
	}
	if g := &next.Share.GPUs[0]; !next.Share.Partitioned() {
		err = l.makePages(next)
	} else if g.Partition.UUID == "" {
		g.Partition.UUID, err = l.Partitions.Create(ctx, *g)
	}
	if err == nil {
		err = deliver(next)
	}
	if err == nil {
		err = e.Save(next)
	}
	if err != nil {
		next.Pages.Close()
		l.End(e, "it could not be made")
		return err
	}
	go l.follow(e.Share.ID)
	return nil
}

func (l *Shares) makePages(t *tenant.Tenant) error {
	// Every process of the tenant may write the usage page, and nobody else.
	var access pages.Access
	switch root := os.Geteuid() == 0; {
	case l.Standalone: // nobody else can learn the folder's name
		access = pages.Access{DirMode: 0o755, UsageMode: 0o666, UID: t.UID}
	case t.Share.Owner.Kind.OnHost():
		access = pages.Access{DirMode: 0o755, UsageMode: 0o600, UID: t.UID, Confine: root, Libraries: t.Share.Owner.Kind == share.KindExec}
	default: // a container has it by a mount
		access = pages.Access{DirMode: 0o700, UsageMode: 0o666, UID: os.Geteuid(), Confine: root, Visitor: t.UID}
	}
	made, err := pages.Create(l.Dir(t.Share.ID), &t.Share, access)
	if err != nil {
		return fmt.Errorf("making the share's pages: %w; check that %s has room", err, l.StateDir)
	}
	t.Pages = made
	for i, g := range t.Share.GPUs {
		// Its guarantee may be lent out already. If a borrower comes only later, it finds this share booked.
		if t.Lends && slices.ContainsFunc(l.Store.Tenants().On(g.UUID), func(other *tenant.Tenant) bool {
			return other.Share.Most(g.UUID) > other.Share.Cap(g.UUID) || other.Pages.Lease(other.Share.Index(g.UUID)) != 0
		}) {
			made.SetLease(i, 1)
		}
		view := l.Cards.Get(g.UUID).View()
		made.SetContextCost(i, view.ContextCost)
		if view.Blind == nil {
			made.Publish(i, pages.Sample{}) // tells the library that measurements will come
		}
	}
	return nil
}

// follow makes each move that a share makes by itself, until it ends or the node closes.
func (l *Shares) follow(id share.ID) {
	for timed := false; l.ctx.Err() == nil; {
		t, unchanged, stop := l.Store.Watch(l.ctx, id)
		if t == nil {
			stop()
			return
		}
		if !timed && t.Share.TimeLimitSeconds != 0 {
			timed = true
			go l.keepTime(id)
		}
		why := l.await(unchanged, t)
		if unchanged.Err() == nil {
			if e, err := l.Store.Edit(l.ctx, id); err == nil {
				if e.Tenant == t { // or else the reason may no longer hold
					l.advance(e, why)
				}
				e.Close()
			}
		}
		stop()
	}
}

// await returns when a share is due to leave its state, and says why; or when ctx ends.
func (l *Shares) await(ctx context.Context, t *tenant.Tenant) (why string) {
	switch {
	case t.State == client.StateDraining:
		l.awaitDrained(ctx, t)
		return "its processes have gone"
	case t.State == client.StateRestarting:
		retry.Sleep(ctx, layout.RestartGrace)
		return "its engine did not start it again"
	case t.LastsUntilReleased():
		<-ctx.Done()
		return ""
	case t.State == client.StateBooked:
		waiting, stop := context.WithDeadline(ctx, t.Share.Created.Add(bindTimeout))
		defer stop()
		if t.Detached || t.Caller.Wait(waiting) != nil {
			<-waiting.Done()
		}
		return "its container was never created"
	default:
		t.Await(ctx)
		poll(ctx, func() bool { return l.gone(ctx, t, proc.ID{}) })
		return "its processes have gone"
	}
}

// gone reports whether a tenant has no process left, but for the one named.
func (l *Shares) gone(ctx context.Context, t *tenant.Tenant, but proc.ID) bool {
	if gone := t.Gone(but); !gone || t.Share.Owner.Kind != share.KindExec {
		return gone
	}
	// A process that has left an exec's tree is still known to the watchdog, if it used a card.
	own := l.Cards.Of(&t.Share)
	own.Sample(ctx)
	return !own.Watched() || !slices.ContainsFunc(own, func(c *cards.Card) bool { return c.Use(t.Share.ID).Processes > 0 })
}

func (l *Shares) awaitDrained(ctx context.Context, t *tenant.Tenant) {
	ctx, stop := context.WithTimeout(ctx, DrainTimeout)
	defer stop()
	own, id, start := l.Cards.Of(&t.Share), t.Share.ID, time.Now()
	poll(ctx, func() bool {
		if own.Sample(ctx); !own.Watched() {
			return time.Since(start) > blindDrainTime
		}
		return !slices.ContainsFunc(own, func(c *cards.Card) bool {
			view := c.View()
			return view.Shares[id].Processes > 0 || view.Returning[id] > 0
		})
	})
}

// advance moves a share one state nearer to its end.
func (l *Shares) advance(e *store.Edit, why string) {
	if e.State == client.StateDraining && hasHistory(e.Tenant) {
		l.History.Add(l.recordOf(e.Tenant))
	}
	switch {
	case e.Live():
		l.move(e, e.In(client.StateDraining), why)
	case e.State == client.StateDraining && e.Restarts && l.Store.Tenants().OwnedBy(e.UID, e.Share.Owner) == e.Tenant:
		l.move(e, e.In(client.StateRestarting), why)
	default:
		l.End(e, why)
	}
}

func (l *Shares) move(e *store.Edit, next *tenant.Tenant, why string) {
	next.Ended = cmp.Or(next.Ended, time.Now())
	if err := e.Move(next); err != nil {
		l.LogOf(&e.Share).Error(err)
	}
	l.LogOf(&e.Share).Debugf("%s: %s", e.State, why)
}

// End removes a share that has no processes and holds no memory.
func (l *Shares) End(e *store.Edit, why string) {
	e.Pages.Close()
	// What cannot be removed now is found and removed at the next start.
	if err := errors.Join(pages.Remove(l.Dir(e.Share.ID)), e.Remove()); err != nil {
		l.LogOf(&e.Share).WithError(err).Error("some of its files are left")
	}
	l.Partitions.Reclaim()
	l.LogOf(&e.Share).Info("ended: " + why)
}

// Release ends a share that nothing draws on, and leaves any other. It waits a moment
// for the driver to free the memory, so that the share has usually gone when it returns.
func (l *Shares) Release(ctx context.Context, caller admit.Caller, id share.ID, exitStatus *int) error {
	t := l.Store.Tenants().Get(id)
	if t == nil {
		return nil
	}
	if err := caller.MayChange(t); err != nil {
		return err
	}
	e, err := l.Store.Edit(ctx, id)
	if errors.Is(err, store.ErrEnded) {
		return nil
	} else if err != nil {
		return err
	}
	draining := e.State == client.StateDraining || e.Live() && l.gone(ctx, e.Tenant, caller.Process)
	if draining {
		next := e.In(client.StateDraining)
		next.Restarts, next.ExitStatus = false, cmp.Or(exitStatus, next.ExitStatus)
		l.move(e, next, "it was released")
	} else if !e.Live() {
		l.End(e, "it was released")
	}
	e.Close()
	if draining && l.Cards.Of(&t.Share).Watched() {
		retry.For(ctx, time.Second, time.Millisecond, func() bool { return l.Store.Tenants().Get(id) == nil })
	}
	return nil
}

func poll(ctx context.Context, done func() bool) {
	if !retry.For(ctx, fastPollTime, fastPoll, done) && ctx.Err() == nil {
		retry.Until(ctx, slowPoll, done)
	}
}
