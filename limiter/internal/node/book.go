package node

import (
	"errors"
	"os"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/place"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const maxShares = 1024

// book places a complete request, makes its pages or its partition, and records it.
func (n *Node) book(caller Caller, ask client.Ask) (t *tenant.Tenant, isNew bool, err error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	if t := n.joinable(ask.Owner); t != nil {
		return t, false, nil
	}
	if err := n.clearWay(caller, ask.Owner); err != nil {
		return nil, false, err
	}
	n.settlePartitions()
	tenants := n.tenants.Load()
	rooms := make([]place.Card, len(n.cards))
	for i, c := range n.cards {
		rooms[i] = n.room(c, c.View(), tenants)
	}
	gpus, err := place.Place(ask, rooms, n.policy())
	if err != nil {
		return nil, false, err
	}

	t = &tenant.Tenant{Pages: new(pages.Pages), Record: ledger.Record{
		Share: share.Share{
			ID: ledger.NewID(), Owner: ask.Owner, GPUs: gpus, Created: time.Now(),
			ComputeLimit: ask.Request.ComputeLimit, OnOverrun: ask.Request.OnOverrun,
		},
		Boot: n.boot, UID: caller.UID, Caller: caller.Process, Detached: ask.Detached, Bare: ask.Bare,
	}}
	if !t.Share.Partitioned() {
		err = n.makePages(t)
	} else if g := &t.Share.GPUs[0]; g.Partition.UUID == "" {
		defer n.reclaimSoon() // in case it never reaches its share
		err = n.makePartition(g, rooms[n.card(g.UUID).Card.Index].MIG)
	}
	if err != nil {
		return nil, false, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.commit(t); err != nil {
		t.Pages.Close()
		return nil, false, errors.Join(err, pages.Remove(n.shareDir(t.Share.ID)))
	}
	return t, true, nil
}

// clearWay sees to it that an owner gets one share and no more.
func (n *Node) clearWay(caller Caller, owner share.Owner) error {
	for _, t := range n.tenants.Load().All() {
		switch {
		case owner.Kind == share.KindExec && t.Share.Owner.Kind == share.KindExec && t.Caller == caller.Process:
			return refuse(client.CodeInvalid, "this process already has share %s; use that one", t.Share.ID)
		case t.Share.Owner == owner && !t.Bound():
			n.end(t, "its owner asked again")
		}
	}
	if len(n.tenants.Load().All()) >= maxShares {
		return refuse(client.CodeNoRoom, "this node has %d shares, which is the most; wait for one to end", maxShares)
	}
	return nil
}

func (n *Node) makePages(t *tenant.Tenant) (err error) {
	if t.Pages, err = pages.Create(n.shareDir(t.Share.ID), &t.Share, n.access(t)); err != nil {
		return refuse(client.CodeInternal, "making the share's pages: %v; check that %s has room", err, n.options.StateDir)
	}
	for i, g := range t.Share.GPUs {
		view := n.card(g.UUID).View()
		t.Pages.SetContextCost(i, view.ContextCost)
		if view.Blind == nil {
			t.Pages.Publish(i, pages.Sample{}) // tells the library that measurements will come
		}
	}
	return nil
}

// access lets every process of the tenant write the usage page, and nobody else.
func (n *Node) access(t *tenant.Tenant) pages.Access {
	confine := os.Geteuid() == 0
	switch {
	case n.options.Standalone: // nobody else can learn the folder's name
		return pages.Access{DirMode: 0o755, UsageMode: 0o666, UID: t.UID}
	case t.Share.Owner.Kind == share.KindExec:
		return pages.Access{DirMode: 0o755, UsageMode: 0o600, UID: t.UID, Confine: confine}
	default: // any user in the container, which has the page by a mount
		return pages.Access{DirMode: 0o700, UsageMode: 0o666, UID: os.Geteuid(), Confine: confine}
	}
}
