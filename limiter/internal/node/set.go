package node

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Set changes the share of a running tenant, on all of its cards or on none.
func (n *Node) Set(ctx context.Context, caller Caller, name string, change client.Change) (share.Share, error) {
	tenants := n.store.Tenants()
	var all []named
	for _, t := range tenants.All() {
		all = append(all, named{t.Share.ID, t.Share.Owner, caller.MayChange(t) == nil})
	}
	found, err := find(all, name, true)
	if err != nil {
		return share.Share{}, err
	}
	t := tenants.Get(found.id)
	if err := caller.MayChange(t); err != nil {
		return share.Share{}, err
	}
	if !caller.Admin && !caller.Member {
		return share.Share{}, admit.Refuse(client.CodeForbidden, "only root and the group gpu-shared may change a share; join the group, and log in again")
	}
	if err := n.policy().CheckPriority(t.Share.Owner, change.Request.Priority); err != nil && !caller.Admin {
		return share.Share{}, err
	}
	e, err := n.store.Edit(ctx, t.Share.ID)
	if err != nil {
		return share.Share{}, admit.Refuse(client.CodeNotFound, "share %s: %v; see `gpu-shared status`", t.Share.ID, err)
	}
	defer e.Close()
	was := e.Share
	next, err := admit.Change(e.Tenant, change.Request, n.rooms(), n.policy())
	if err == nil && e.Pages.Lost() {
		err = admit.Refuse(client.CodeInvalid, "the pages of share %s are lost, so its library would not hear of a change; restart it", was.ID)
	}
	if err == nil {
		err = n.resize(ctx, e, next, change.Force)
	}
	if err != nil {
		return share.Share{}, err
	}
	n.report(client.Event{
		Kind: client.EventSet, Share: was.ID, Owner: was.Owner, Cap: next.Share.GPUs[0].Cap,
		Message: fmt.Sprintf("uid %d changed %v (share %s) from %s to %s", caller.UID, was.Owner, was.ID, was.Terms(), next.Share.Terms()),
	})
	return next.Share, nil
}

// resize moves a tenant to new caps. At every step the library's cap is no
// higher than the watchdog's, so that a change alone never gets it killed.
func (n *Node) resize(ctx context.Context, e *store.Edit, next *tenant.Tenant, force bool) error {
	was, own := e.Tenant, n.cards.Of(&e.Share)
	own.Sample(ctx)
	if n.fitsUse(was, next) != nil {
		was.Pages.Trim(ctx) // what does not fit may be only a framework's cache
		own.Sample(ctx)
	}
	w := schedule.NewGrowth(&next.Share, time.Now())
	n.line.Join(w)
	defer n.line.Leave(w)
	n.booker.Trim(ctx)
	if d, err := n.line.Try(ctx, w); err != nil || d.Start == nil {
		return cmp.Or(err, admit.Refuse(client.CodeNoRoom, "%s", d.Why))
	}
	defer func() { setCaps(e.Tenant, e.Tenant) }()
	if !force {
		// Twice: the first spares the tenant a needless squeeze, and the second
		// sees what it took before the squeeze began.
		if err := n.fitsUse(was, next); err != nil {
			return err
		}
		setCaps(was, next)
		own.Sample(ctx)
		if err := cmp.Or(ctx.Err(), n.fitsUse(was, next)); err != nil {
			return err
		}
	}
	if err := e.Resize(next); err != nil {
		return err
	}
	if err := n.shares.RenewDriverLimits(context.WithoutCancel(ctx), e); err != nil {
		return admit.Refuse(client.CodeInternal, "the cap has changed, but not the driver's own limit (%v); run this again", err)
	}
	return nil
}

// setCaps gives the library the lower of two caps on each card.
func setCaps(a, b *tenant.Tenant) {
	for i, g := range a.Share.GPUs {
		a.Pages.SetCap(i, min(g.Cap, b.Share.GPUs[i].Cap), min(a.Share.Reach(i), b.Share.Reach(i)))
	}
}

func (n *Node) fitsUse(t, next *tenant.Tenant) error {
	for _, g := range next.Share.GPUs {
		switch c, most := n.cards.Get(g.UUID), next.Share.Most(g.UUID); {
		case most >= t.Share.Most(g.UUID):
		case !(cards.Cards{c}).Watched():
			return admit.Refuse(client.CodeInvalid, "NVML cannot tell what %v uses on %v; add --force to shrink it anyway", t.Share.Owner, c.Card)
		case c.Use(t.Share.ID).Memory > most:
			return admit.Refuse(client.CodeInvalid, "%v uses %v on %v, more than %v; have it free some, or add --force and the watchdog will kill until it fits",
				t.Share.Owner, c.Use(t.Share.ID).Memory, c.Card, most)
		}
	}
	return nil
}
