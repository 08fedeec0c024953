package node

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Set changes a request that waits, or the share of a running tenant: on all of its cards or on none.
func (n *Node) Set(ctx context.Context, caller Caller, name string, change client.Change) (client.Changed, error) {
	queue, _ := n.line.Queue()
	tenants := n.store.Tenants()
	queue = slices.DeleteFunc(queue, func(d schedule.Decision) bool { return tenants.Get(d.ID) != nil })
	var all []named
	for _, t := range tenants.All() {
		all = append(all, named{t.Share.ID, t.Share.Owner, t.Share.User, caller.Owns(t.UID)})
	}
	for _, d := range queue {
		all = append(all, named{d.ID, d.Ask.Owner, d.Ask.Request.User, caller.Owns(d.UID)})
	}
	found, err := find(all, name, true)
	switch {
	case err != nil:
	case !found.own:
		err = admit.NotYours(found.id)
	case !caller.Admin && !caller.Member:
		err = admit.Refuse(client.CodeForbidden, "only root and the group gpu-shared may change a share; join the group, and log in again")
	case !caller.Admin:
		err = n.policy().For(found.user).CheckTerms(found.owner, change.Request)
	}
	if err != nil {
		return client.Changed{}, err
	}
	if i := slices.IndexFunc(queue, func(d schedule.Decision) bool { return d.ID == found.id }); i >= 0 {
		return n.setWaiting(caller, queue[i], change.Request)
	}
	s, err := n.setRunning(ctx, caller, found.id, change)
	return client.Changed{Share: s}, err
}

// setWaiting keeps the request's place in the queue.
func (n *Node) setWaiting(caller Caller, d schedule.Decision, change share.Request) (changed client.Changed, err error) {
	old, next := d.Waiter, d.Waiter.Queued
	switch {
	case old.IsPod():
		return changed, admit.Refuse(client.CodeInvalid, "Kubernetes asks for %v, and would ask again as before; change the pod", old.Ask.Owner)
	case change.IsZero() || !change.Without(share.InQueue).IsZero():
		return changed, admit.Refuse(client.CodeInvalid, "only these keys of a waiting request can change: %s; give one of them", strings.Join(share.Names(share.InQueue), ", "))
	case change.Wait != nil && *change.Wait <= time.Since(old.Since):
		return changed, admit.Refuse(client.CodeInvalid, "%v has waited longer than that already; give a longer wait, or use `gpu-shared stop`", old.Ask.Owner)
	}
	rooms, policy := n.rooms(), n.policy()
	next.Ask.Request = change.Or(old.Ask.Request)
	if next.Ask.Request, err = admit.Review(next.Ask, rooms, policy); err != nil {
		return changed, err
	}
	w, err := schedule.NewRequest(next, rooms, policy)
	if err == nil {
		err = n.records.PutNote(next)
	}
	if err != nil {
		return changed, err
	}
	if d.Waiter = w; !n.line.Replace(old, w, queued(d)) {
		_ = n.records.RemoveNote(next) // the next daemon drops a record whose caller has gone
		return changed, admit.Refuse(client.CodeInvalid, "%v has just left the queue, unchanged; see `gpu-shared status`, and run this again", old.Ask.Owner)
	}
	n.options.Events.Add(client.Event{
		Kind: client.EventSet, Owner: next.Ask.Owner, User: next.Ask.Request.User,
		Message: fmt.Sprintf("uid %d changed the waiting request of %v (%s) to %s", caller.UID, next.Ask.Owner, next.ID, change.Terms()),
	})
	return client.Changed{Share: share.Share{ID: next.ID, Owner: next.Ask.Owner}, Waiter: new(waiterOf(d))}, nil
}

func (n *Node) setRunning(ctx context.Context, caller Caller, id share.ID, change client.Change) (share.Share, error) {
	e, err := n.store.Edit(ctx, id)
	if err != nil {
		return share.Share{}, admit.Refuse(client.CodeNotFound, "share %s: %v; see `gpu-shared status`", id, err)
	}
	defer e.Close()
	was := e.Share
	next, err := admit.Change(e.Tenant, change.Request, n.rooms(), n.policy())
	if err == nil && change.Request.TimeLimit != 0 {
		err = n.mayRetime(caller, e.Tenant, next, change.Force)
	}
	switch {
	case err != nil:
	case admit.OnlyTime(change.Request):
		err = e.Save(next)
	case e.Pages.Lost():
		err = admit.Refuse(client.CodeInvalid, "the pages of share %s are lost, so its library would not hear of a change; restart it", was.ID)
	default:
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

// mayRetime refuses a time limit that has passed already, or that would take back a waiter's latest start.
func (n *Node) mayRetime(caller Caller, was, next *tenant.Tenant, force bool) error {
	owner := was.Share.Owner
	if ran := was.Ran(time.Now()); ran >= next.Share.TimeLimit() && !force {
		return admit.Refuse(client.CodeInvalid, "%v has run for %s, and a time-limit counts from the start; give a longer one, or add --force to stop it now",
			owner, share.FormatTime(ran))
	}
	if caller.Admin || was.Ends().IsZero() {
		return nil
	}
	_, kept := n.line.Queue()
	for i, k := range kept {
		if was.Share.Cap(n.cards[i].Card.UUID) > 0 && !was.Ends().After(k.Until) && (next.Ends().IsZero() || next.Ends().After(k.Until)) {
			return admit.Refuse(client.CodeNoRoom, "a request in the queue counts on %v to have ended in %s; ask for no more than that, or ask root",
				owner, share.FormatTime(max(time.Until(k.Until), 0)))
		}
	}
	return nil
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
