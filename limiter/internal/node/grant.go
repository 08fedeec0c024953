package node

import (
	"errors"
	"os"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/place"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	maxShares    = 1024
	maxOwnerText = 1024
)

// Grant books a share and gives the edits that deliver it, or books nothing.
func (n *Node) Grant(caller Caller, ask client.Ask) (client.Grant, error) {
	if err := mayAsk(caller, ask); err != nil {
		return client.Grant{}, err
	}
	if t := n.joinable(ask.Owner); t != nil {
		return n.deliver(t)
	}
	if ask.Existing {
		return client.Grant{}, refuse(client.CodeNotFound, "%v has no share", ask.Owner)
	}
	var err error
	if ask.Request, err = n.complete(ask); err != nil {
		return client.Grant{}, err
	}
	n.refresh()
	t, isNew, err := n.book(caller, ask)
	if err != nil {
		return client.Grant{}, err
	}
	grant, err := n.deliver(t)
	if isNew && err != nil {
		n.end(t, "it could not be delivered")
	} else if isNew {
		n.log(&t.Share).WithField("gpus", t.Share.GPUs).Info("granted")
	}
	return grant, err
}

// joinable gives the share that an owner has, if more containers may draw on it.
func (n *Node) joinable(owner share.Owner) *tenant.Tenant {
	if t := n.tenants.Load().OwnedBy(owner); t != nil && t.Joint() {
		return t
	}
	return nil
}

func (n *Node) deliver(t *tenant.Tenant) (grant client.Grant, err error) {
	grant.Share = t.Share
	switch dir := n.shareDir(t.Share.ID); {
	case t.Bare:
	case t.Share.Owner.Kind == share.KindExec:
		grant.Edits, err = n.injector.Exec(&t.Share, dir)
	default:
		grant.Edits, err = n.injector.Container(t.Record, dir)
	}
	return grant, err
}

var kinds = []share.Kind{share.KindContainer, share.KindExec, share.KindPod, share.KindAllotment, share.KindClaim}

func mayAsk(caller Caller, ask client.Ask) error {
	switch owner := ask.Owner; {
	case !caller.Admin && !caller.Member:
		return refuse(client.CodeForbidden, "uid %d may not take shares; join the group gpu-shared, and log in again", caller.UID)
	case !slices.Contains(kinds, owner.Kind):
		return refuse(client.CodeInvalid, "no owner is of the kind %.64q; the kinds are %v", owner.Kind, kinds)
	case owner.Kind != share.KindExec && !caller.Admin:
		return refuse(client.CodeForbidden, "only root may take a share for a container; use an engine that runs as root, or `gpu-shared exec`")
	case (ask.Bare || ask.Detached) && owner.Kind != share.KindContainer, len(ask.Exact) > 0 && owner.Kind == share.KindExec:
		return refuse(client.CodeInvalid, "only a container's share can be bare or detached, and an exec's cannot be exact")
	case owner.ID == "" || len(owner.ID) > maxOwnerText || len(owner.Name) > maxOwnerText:
		return refuse(client.CodeInvalid, "an owner needs an id, and its id and name may each be %d bytes at most", maxOwnerText)
	case caller.Process.PID == 0 && owner.Kind != share.KindAllotment && owner.Kind != share.KindClaim:
		return refuse(client.CodeForbidden, "the daemon cannot see the calling process; run the daemon in the host's pid namespace")
	}
	return nil
}

// complete fills a request from the node's defaults, and refuses what the node cannot enforce.
func (n *Node) complete(ask client.Ask) (share.Request, error) {
	defaults := n.options.Config.Defaults
	if len(ask.Exact) > 0 {
		defaults = share.Request{OnOverrun: defaults.OnOverrun}
	} else if ask.Request.IsZero() && defaults.IsZero() && ask.Owner.Kind == share.KindContainer {
		return share.Request{}, refuse(client.CodeNoRequest, "%v asks for no share, and this node has no [defaults]", ask.Owner)
	}
	if len(ask.Visible) > 0 && ask.Visible[0] != "all" {
		defaults.GPUs, defaults.Devices = 0, nil // the owner has named both
	}
	r := ask.Request.Or(defaults).Or(share.Request{OnOverrun: share.KillProcess})
	if r.Memory == (share.Memory{}) {
		r.Memory.Percent = r.Compute
	}
	unsupported := func(what string) error {
		return refuse(client.CodeInvalid, "%v asks for %s, which is not supported in this release; leave it out", ask.Owner, what)
	}
	switch {
	case r.Compute != 0 || slices.ContainsFunc(ask.Exact, func(g share.GPU) bool { return g.Compute != 0 }):
		return r, unsupported("compute")
	case r.ComputeLimit != 0:
		return r, unsupported("compute-limit")
	case r.Isolation == share.IsolationMIG:
		return r, unsupported("isolation=mig")
	case len(r.Containers) > 0:
		return r, unsupported("containers")
	case r.Memory == (share.Memory{}) && len(ask.Exact) == 0:
		return r, refuse(client.CodeInvalid,
			"%v names no memory; give it as GPU_SHARED_MEMORY=4Gi, gpu-shared.io/memory=4Gi or --memory 4Gi, or under [defaults] in the node's config", ask.Owner)
	}
	return r, nil
}

// book places a complete request, makes its pages and records it.
func (n *Node) book(caller Caller, ask client.Ask) (t *tenant.Tenant, isNew bool, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if t := n.joinable(ask.Owner); t != nil {
		return t, false, nil
	}
	if err := n.clearWay(caller, ask.Owner); err != nil {
		return nil, false, err
	}
	tenants := n.tenants.Load()
	rooms := make([]place.Card, len(n.cards))
	for i, c := range n.cards {
		rooms[i] = c.room(c.View(), tenants)
	}
	gpus := ask.Exact
	if len(gpus) > 0 {
		err = place.Check(ask.Owner, gpus, rooms, n.policy())
	} else {
		gpus, err = place.Place(ask, rooms, n.policy())
	}
	if err != nil {
		return nil, false, err
	}

	t = &tenant.Tenant{Record: ledger.Record{
		Share: share.Share{ID: ledger.NewID(), Owner: ask.Owner, GPUs: gpus, OnOverrun: ask.Request.OnOverrun, Created: time.Now()},
		Boot:  n.boot, UID: caller.UID, Caller: caller.Process, Detached: ask.Detached, Bare: ask.Bare,
	}}
	dir := n.shareDir(t.Share.ID)
	if t.Pages, err = pages.Create(dir, &t.Share, n.access(t)); err != nil {
		return nil, false, refuse(client.CodeInternal, "making the share's pages: %v; check that %s has room", err, n.options.StateDir)
	}
	for i, g := range gpus {
		view := n.card(g.UUID).View()
		t.Pages.SetContextCost(i, view.ContextCost)
		if !view.Blind {
			t.Pages.Publish(i, pages.Sample{}) // tells the library that measurements will come
		}
	}
	if err := n.commit(t); err != nil {
		t.Pages.Close()
		return nil, false, errors.Join(err, pages.Remove(dir))
	}
	for _, c := range n.cards {
		c.Wake()
	}
	return t, true, nil
}

// clearWay sees to it that an owner gets one share and no more. It needs n.mu.
func (n *Node) clearWay(caller Caller, owner share.Owner) error {
	for _, t := range n.tenants.Load().All() {
		switch {
		case owner.Kind == share.KindExec && t.Share.Owner.Kind == share.KindExec && t.Caller == caller.Process:
			return refuse(client.CodeInvalid, "this process already has share %s; use that one", t.Share.ID)
		case t.Share.Owner == owner && !t.Bound():
			n.endLocked(t, "its owner asked again")
		}
	}
	if len(n.tenants.Load().All()) >= maxShares {
		return refuse(client.CodeNoRoom, "this node has %d shares, which is the most; wait for one to end", maxShares)
	}
	return nil
}

// access lets every process of the tenant write the usage page, and nobody else.
func (n *Node) access(t *tenant.Tenant) pages.Access {
	confine := os.Geteuid() == 0
	switch {
	case n.options.Lone: // nobody else can learn the folder's name
		return pages.Access{DirMode: 0o755, UsageMode: 0o666, UID: t.UID}
	case t.Share.Owner.Kind == share.KindExec:
		return pages.Access{DirMode: 0o755, UsageMode: 0o600, UID: t.UID, Confine: confine}
	default: // any user in the container, which has the page by a mount
		return pages.Access{DirMode: 0o700, UsageMode: 0o666, UID: os.Geteuid(), Confine: confine}
	}
}
