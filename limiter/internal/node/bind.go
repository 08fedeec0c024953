package node

import (
	"errors"
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Bind makes a container that is created, but not yet started, a share's tenant.
// It may be called again for the same container.
func (n *Node) Bind(caller Caller, id share.ID, container client.Binding) error {
	pid := container.PID
	if !caller.Admin {
		return refuse(client.CodeForbidden, "only root may bind a share to a container")
	}
	t := n.tenants.Load().Get(id)
	stat, err := proc.ReadStat(pid)
	if err != nil {
		return refuse(client.CodeInvalid, "the container's process %d: %v; run the daemon in the engine's pid namespace", pid, err)
	}
	if t != nil && slices.ContainsFunc(t.Bindings, func(b ledger.Binding) bool { return b.Init == stat.ID }) {
		return nil // the answer to an earlier call was lost
	}
	if err := bindable(t, id); err != nil {
		return err
	}
	binding := ledger.Binding{Container: fmt.Sprintf("%.256s", container.Container), Init: stat.ID}
	if binding.Cgroup, err = proc.OwnCgroup(pid); err != nil {
		return refuse(client.CodeInvalid, "%v cannot be watched: %v", t.Share.Owner, err)
	}
	for _, other := range n.tenants.Load().All() {
		if slices.ContainsFunc(other.Bindings, func(b ledger.Binding) bool { return b.Init == stat.ID }) {
			return refuse(client.CodeInvalid, "this container has the share of %v, and cannot draw on that of %v too; ask for all of its GPUs in one request or claim",
				other.Share.Owner, t.Share.Owner)
		}
	}
	// The driver limits one cgroup, so it cannot hold a share that several draw on.
	if unified, err := proc.OwnUnifiedCgroup(pid); err == nil && !t.Joint() && !t.Share.Partitioned() {
		switch err := n.limitInDriver(&t.Share, unified); {
		case err == nil:
			binding.Limited = unified
		case !errors.Is(err, errors.ErrUnsupported):
			n.log(&t.Share).WithError(err).Warn("the driver did not take the cap; the other layers hold it")
		}
	}
	if t.Bare && binding.Limited.Dir == "" && !n.guarded(&t.Share) {
		return refuse(client.CodeInvalid, "nothing would hold the cap of %v: it has no intercept library, the driver has no limits, "+
			"and the watchdog is blind or only reports; run it through gpu-shared-runtime", t.Share.Owner)
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	t = n.tenants.Load().Get(id)
	if err := bindable(t, id); err != nil {
		return err
	}
	bound := &tenant.Tenant{Record: t.Clone(), Pages: t.Pages}
	bound.Bindings = append(slices.DeleteFunc(bound.Bindings, func(b ledger.Binding) bool { return !b.Cgroup.Exists() }), binding)
	return n.commit(bound)
}

func bindable(t *tenant.Tenant, id share.ID) error {
	if t == nil {
		return refuse(client.CodeNotFound, "share %.64q has ended; create the container again through gpu-shared's runtime", id)
	}
	if t.Bound() && !t.Joint() {
		return refuse(client.CodeInvalid, "share %s already has its tenant; create the container through gpu-shared's runtime", id)
	}
	return nil
}

// limitInDriver has the driver itself hold a cgroup to a share's caps.
func (n *Node) limitInDriver(s *share.Share, cgroup proc.Cgroup) error {
	for _, g := range s.GPUs {
		c := n.card(g.UUID)
		if c == nil {
			return errors.ErrUnsupported
		}
		if err := c.Card.LimitCgroup(cgroup.Dir, g.Cap); err != nil {
			return err
		}
	}
	return nil
}

// renewDriverLimits brings the driver's limits into line with a tenant's record.
func (n *Node) renewDriverLimits(r ledger.Record) error {
	for _, b := range r.Bindings {
		if b.Limited.Exists() {
			if err := n.limitInDriver(&r.Share, b.Limited); err != nil {
				return err
			}
		}
	}
	return nil
}
