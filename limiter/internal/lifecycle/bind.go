package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Bind makes a container a share's tenant, with the cgroup that cgroupOf gives for its first process.
// It may be called again for the same container.
func (l *Shares) Bind(ctx context.Context, id share.ID, container client.Binding, cgroupOf func(pid int) (proc.Cgroup, error)) error {
	stat, err := proc.ReadStat(container.PID)
	if err != nil {
		return admit.Refuse(client.CodeInvalid, "the container's process %d: %v; run the daemon in the engine's pid namespace", container.PID, err)
	}
	e, err := l.Store.Edit(ctx, id)
	if err == nil {
		defer e.Close()
	}
	has := func(t *tenant.Tenant) bool {
		return slices.ContainsFunc(t.Bindings, func(b ledger.Binding) bool { return b.Init == stat.ID })
	}
	switch {
	case errors.Is(err, store.ErrEnded) || err == nil && e.Leaving():
		return admit.Refuse(client.CodeNotFound, "share %.64q has ended; create the container again through gpu-shared's runtime", id)
	case err != nil:
		return err
	case has(e.Tenant):
		return nil // the answer to an earlier call was lost
	case e.Bound() && !e.SharedByPod():
		return admit.Refuse(client.CodeInvalid, "share %s already has its tenant; create the container through gpu-shared's runtime", id)
	}
	binding := ledger.Binding{Container: fmt.Sprintf("%.256s", container.Container), Init: stat.ID, TerminationLog: container.TerminationLog}
	if e.UID != os.Geteuid() && e.UID != 0 {
		binding.TerminationLog = "" // we would write to it as root
		binding.Mounts, err = proc.OwnMounts(container.PID, e.UID)
	} else {
		binding.Cgroup, err = cgroupOf(container.PID)
	}
	if err != nil {
		return admit.Refuse(client.CodeInvalid, "%v cannot be watched: %v", e.Share.Owner, err)
	}
	all := l.Store.Tenants().All()
	if i := slices.IndexFunc(all, has); i >= 0 {
		return admit.Refuse(client.CodeInvalid, "this container has the share of %v, and cannot draw on that of %v too; ask for all of its GPUs in one request or claim",
			all[i].Share.Owner, e.Share.Owner)
	}
	for _, c := range l.Cards {
		if slices.Contains(container.Minors, c.Card.DeviceMinor()) && e.Share.Index(c.Card.UUID) < 0 {
			return admit.Refuse(client.CodeInvalid, "the container has the device of %v, which is outside the share of %v and so would have no cap; "+
				"ask for all of its GPUs in one way, and not from another device plugin too", c.Card, e.Share.Owner)
		}
	}
	// The driver limits one cgroup to one figure, so it cannot enforce a share that several draw on, or that grows.
	suitsDriver := !e.SharedByPod() && !e.Share.Partitioned() && !e.Share.Auto && !e.WholeCards
	if unified, err := proc.OwnUnifiedCgroup(container.PID); err == nil && suitsDriver {
		switch err := l.limitInDriver(ctx, &e.Share, unified); {
		case err == nil:
			binding.Limited = unified
		case !errors.Is(err, errors.ErrUnsupported):
			l.LogOf(&e.Share).WithError(err).Warn("the driver did not take the cap; the library and the watchdog enforce it")
		}
	}
	if e.NoLibrary && !e.WholeCards && binding.Limited.Dir == "" && !l.Cards.Guard(&e.Share) {
		return admit.Refuse(client.CodeInvalid, "nothing would hold the cap of %v: it has no intercept library, the driver has no limits, "+
			"and the watchdog is blind or only reports; run it through gpu-shared-runtime", e.Share.Owner)
	}
	bound := e.In(cmp.Or(e.Checkpoint.State, client.StateRunning))
	bound.Bindings = append(slices.DeleteFunc(bound.Bindings, func(b ledger.Binding) bool { return !b.Cgroup.Exists() }), binding)
	l.LogOf(&e.Share).WithField("cgroup", binding.Cgroup.Dir).Debugf("binding pid %d", container.PID)
	return e.Save(bound)
}

// limitInDriver has the driver itself hold a cgroup to a share's caps.
func (l *Shares) limitInDriver(ctx context.Context, s *share.Share, cgroup proc.Cgroup) error {
	for _, g := range s.GPUs {
		c := l.Cards.Get(g.UUID)
		if c == nil {
			return errors.ErrUnsupported
		}
		if err := c.Card.SetCgroupLimit(ctx, cgroup.Dir, s.Most(g.UUID)); err != nil {
			return err
		}
	}
	return nil
}

// RenewDriverLimits brings the driver's limits into line with a share's caps.
func (l *Shares) RenewDriverLimits(ctx context.Context, e *store.Edit) error {
	for _, b := range e.Bindings {
		if b.Limited.Exists() {
			if err := l.limitInDriver(ctx, &e.Share, b.Limited); err != nil {
				return err
			}
		}
	}
	return nil
}
