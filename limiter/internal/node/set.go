package node

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/place"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Set changes the share of a running tenant, on all of its cards or on none.
func (n *Node) Set(caller Caller, name string, change client.Change) (share.Share, error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	t, err := find(n.tenants.Load().All(), name)
	if err != nil {
		return share.Share{}, err
	}
	if err := mayChange(caller, t); err != nil {
		return share.Share{}, err
	}
	next, err := n.changed(t, change.Request)
	if err != nil {
		return share.Share{}, err
	}
	if err := n.resize(t, next, change.Force); err != nil {
		return share.Share{}, err
	}
	n.Events.Add(client.Event{
		Kind: client.EventSet, Share: t.Share.ID, Owner: t.Share.Owner, Cap: next.Share.GPUs[0].Cap,
		Message: fmt.Sprintf("uid %d changed %v (share %s) from %s to %s",
			caller.UID, t.Share.Owner, t.Share.ID, t.Share.Terms(), next.Share.Terms()),
	})
	return next.Share, nil
}

// find gives the tenant with that id or name, or else with that prefix of one.
func find(tenants []*tenant.Tenant, name string) (*tenant.Tenant, error) {
	name = strings.TrimSpace(name)
	for _, matches := range []func(string) bool{
		func(known string) bool { return known == name },
		func(known string) bool { return strings.HasPrefix(known, name) },
	} {
		found := slices.DeleteFunc(slices.Clone(tenants), func(t *tenant.Tenant) bool {
			return name == "" || !slices.ContainsFunc([]string{string(t.Share.ID), t.Share.Owner.ID, t.Share.Owner.Name}, matches)
		})
		if len(found) == 1 {
			return found[0], nil
		}
		if len(found) > 1 {
			return nil, refuse(client.CodeInvalid, "%.64q fits %d shares, %s and %s among them; give the share's id from `gpu-shared status`",
				name, len(found), found[0].Share.ID, found[1].Share.ID)
		}
	}
	return nil, refuse(client.CodeNotFound, "no share has the name or id %.64q; `gpu-shared status` lists them", name)
}

// changed gives t as the request would have it.
func (n *Node) changed(t *tenant.Tenant, r share.Request) (*tenant.Tenant, error) {
	rest := r
	rest.Memory, rest.Compute, rest.ComputeLimit = share.Memory{}, 0, 0
	switch {
	case r.IsZero() || !rest.IsZero():
		return nil, refuse(client.CodeInvalid, "only the memory, compute and compute-limit of a running share can change; give one of those")
	case t.Bare && (r.Compute != 0 || r.ComputeLimit != 0):
		return nil, refuse(client.CodeInvalid, "%v has no intercept library to pace it; only its memory can change", t.Share.Owner)
	case t.Share.Partitioned():
		return nil, refuse(client.CodeInvalid, "%v has a MIG partition, which cannot be resized; restart it with another request", t.Share.Owner)
	case t.Held():
		return nil, refuse(client.CodeInvalid, "Kubernetes has booked %v, and would not know of a change; change the pod's request", t.Share.Owner)
	case !t.Bound():
		return nil, refuse(client.CodeInvalid, "%v is still being created; try again once it runs", t.Share.Owner)
	case t.Pages.Lost():
		return nil, refuse(client.CodeInvalid, "the pages of share %s are lost, so its library would not hear of a change; restart it", t.Share.ID)
	}
	next := &tenant.Tenant{Record: t.Clone(), Pages: t.Pages}
	for i, g := range t.Share.GPUs {
		c := n.card(g.UUID)
		if c == nil {
			return nil, refuse(client.CodeInvalid, "the node no longer has %s; restart %v", g.UUID, t.Share.Owner)
		}
		next.Share.GPUs[i].Cap = cmp.Or(r.Memory.Of(c.usable), g.Cap)
		next.Share.GPUs[i].Compute = cmp.Or(r.Compute, g.Compute)
	}
	next.Share.ComputeLimit = cmp.Or(r.ComputeLimit, t.Share.ComputeLimit)
	if err := n.checkCompute(t.Share.Owner, next.Share.GPUs[0].Compute, next.Share.ComputeLimit); err != nil {
		return nil, err
	}
	return next, nil
}

// resize moves a tenant to new caps. At every step the library's cap is no
// higher than the watchdog's, so that a change alone never gets it killed.
func (n *Node) resize(t, next *tenant.Tenant, force bool) error {
	n.refresh()
	settled := t
	defer func() { setCaps(settled, settled) }()
	if !force {
		// Twice: the first spares the tenant a needless squeeze, and the second
		// sees what it took before the squeeze began.
		if err := n.fitsUse(t, next); err != nil {
			return err
		}
		setCaps(t, next)
		n.refresh()
		if err := n.fitsUse(t, next); err != nil {
			return err
		}
	}
	if err := n.rebook(t, next); err != nil {
		return err
	}
	settled = next
	if err := n.renewDriverLimits(next.Record); err != nil {
		return refuse(client.CodeInternal, "the cap has changed, but not the driver's own limit (%v); run this again", err)
	}
	return nil
}

// setCaps gives the library the lower of two caps on each card.
func setCaps(a, b *tenant.Tenant) {
	for i, g := range a.Share.GPUs {
		a.Pages.SetCap(i, min(g.Cap, b.Share.GPUs[i].Cap))
	}
}

func (n *Node) fitsUse(t, next *tenant.Tenant) error {
	for i, g := range next.Share.GPUs {
		if g.Cap >= t.Share.GPUs[i].Cap {
			continue
		}
		card := n.card(g.UUID).Card
		switch use, watched := n.use(t.Share.ID, g.UUID); {
		case !watched:
			return refuse(client.CodeInvalid, "NVML cannot tell what %v uses on %v; add --force to shrink it anyway", t.Share.Owner, card)
		case use.Memory > g.Cap:
			return refuse(client.CodeInvalid, "%v uses %v on %v, more than %v; have it free some, or add --force and the watchdog will kill until it fits",
				t.Share.Owner, use.Memory, card, g.Cap)
		}
	}
	return nil
}

func (n *Node) rebook(t, next *tenant.Tenant) error {
	others := n.tenants.Load().Without(t.Share.ID)
	for i, g := range next.Share.GPUs {
		c := n.card(g.UUID)
		room := n.room(c, c.View(), others)
		// What does not grow needs no room, even on a card that others have overfilled.
		was := t.Share.GPUs[i]
		if g.Cap > was.Cap && !n.policy().Fits(room, g) || g.Compute > was.Compute && !room.Guarantees(g.Compute) {
			return refuse(client.CodeNoRoom, "%v cannot grow to %s: for it, %s. Ask for less, or see who holds the rest with `gpu-shared status`",
				t.Share.Owner, next.Share.Terms(), place.Shortfall(room, g, n.policy()))
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.tenants.Load().Get(t.Share.ID) != t {
		return refuse(client.CodeNotFound, "share %s ended or changed meanwhile; see `gpu-shared status`", t.Share.ID)
	}
	return n.commit(next)
}
