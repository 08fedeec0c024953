package node

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/lifecycle"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/queue"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// errNotYet means that a request is to be tried again in a moment.
var errNotYet = errors.New("room is on its way")

// attempt is one call for a share, over all its tries.
type attempt struct {
	caller Caller
	// Queued has the request. Once complete is set, that has the node's defaults and its user.
	ledger.Queued
	complete bool
	// entry is nil for a request that passes the queue. waiting means that it is in the queue.
	entry   *queue.Entry
	waiting bool
}

// queues reports whether the request joins the queue if there is no room.
func (a *attempt) queues() bool {
	return a.Ask.Request.Wait != nil && *a.Ask.Request.Wait > 0
}

// Grant books a share and gives the edits that deliver it, or books nothing. It waits for room that the
// driver is about to free, or that a tenant is leaving for host memory. A request that is in the queue gets CodeQueued after a while, and is then made again.
func (n *Node) Grant(ctx context.Context, caller Caller, ask client.Ask) (grant client.Grant, err error) {
	if err := caller.MayAsk(ask); err != nil {
		return grant, n.recordRefusal(caller, ask.Owner, "", err)
	}
	a := &attempt{caller: caller, Queued: ledger.Queued{ID: ledger.NewID(), Ask: ask, UID: caller.UID, Caller: caller.Process, Since: time.Now()}}
	if a.entry = n.queue.Resume(caller.Process, ask.Owner); a.entry != nil {
		a.Queued, a.complete, a.waiting = a.entry.Queued, true, true
		grant, err = n.wait(ctx, a)
	} else {
		if !retry.For(ctx, lifecycle.DrainTimeout, 20*time.Millisecond, func() bool {
			grant, err = n.grant(ctx, a, true)
			return !errors.Is(err, errNotYet)
		}) {
			grant, err = n.grant(ctx, a, false)
		}
		if client.CodeOf(err) == client.CodeNoRoom && a.entry != nil && a.Ask.Request.Wait != nil {
			err = n.join(a, err)
		}
	}
	if code := client.CodeOf(err); code == client.CodeNoRequest || code == client.CodeNotFound || code == client.CodeQueued {
		return grant, err // these only answer a question
	} else if err != nil {
		return grant, n.recordRefusal(caller, a.Ask.Owner, a.user(), err)
	}
	if err := inject.NameForSystemd(grant.Edits.DeviceNodes); err != nil {
		n.shares.LogOf(&grant.Share).WithError(err).Warn("`systemctl daemon-reload` may take the tenant's GPUs away; use runc 1.1.7 and systemd 240, or later")
	}
	grant.CUDA = n.driver.CUDA
	return grant, nil
}

// grant is one try. Only with mayWait does it give errNotYet.
func (n *Node) grant(ctx context.Context, a *attempt, mayWait bool) (grant client.Grant, err error) {
	ask := a.Ask
	deliver := func(t *tenant.Tenant) (err error) {
		grant.Share = t.Share
		grant.Edits, err = n.edits(ctx, t, ask)
		return err
	}
	// An exec's id is the caller's own word, so it gives no claim on an earlier share.
	last := n.store.Tenants().OwnedBy(ask.Owner)
	var old *store.Edit
	if last != nil && ask.Owner.Kind != share.KindExec {
		if old, err = n.store.Edit(ctx, last.Share.ID); err == nil {
			defer old.Close()
		} else if !errors.Is(err, store.ErrEnded) {
			return grant, err
		}
	}
	switch {
	case old != nil && old.Joint() && !old.Leaving():
		err = deliver(old.Tenant)
		return grant, err
	case ask.Existing:
		return grant, admit.Refuse(client.CodeNotFound, "%v has no share", ask.Owner)
	case old == nil, old.State == client.StateBooked, old.State == client.StateRestarting:
	case mayWait && old.Restarts && old.Gone(proc.ID{}):
		return grant, errNotYet // its own room, once that has drained
	default:
		old = nil // it ends by itself
	}

	if err := n.complete(ctx, a); client.CodeOf(err) == client.CodeNoRequest && ask.WholeCards {
		return n.wholeCards(ctx, ask)
	} else if err != nil {
		return grant, err
	}
	e, err := n.book(ctx, a, old, mayWait)
	if err != nil {
		return grant, err
	}
	defer e.Close()
	if err := n.shares.Prepare(ctx, e, deliver); err != nil {
		return client.Grant{}, err
	}
	var uuids []string
	for _, g := range e.Share.GPUs {
		uuids = append(uuids, g.UUID)
	}
	n.shares.LogOf(&e.Share).WithField("gpus", strings.Join(uuids, ",")).Info("granted " + e.Share.Terms())
	return grant, nil
}

// book places a complete request, and takes its room. It replaces old, the owner's last share, if that is not nil.
func (n *Node) book(ctx context.Context, a *attempt, old *store.Edit, mayWait bool) (*store.Edit, error) {
	ask := a.Ask
	// The new request may differ, and need the room that the old partition takes.
	if old != nil && old.Share.Partitioned() && old.State == client.StateBooked {
		n.shares.End(old, "its owner asked again")
		old = nil
	}
	n.cards.Sample(ctx)
	var rooms []admit.Card
	var gpus []share.GPU
	var inTheWay *tenant.Set
	e, err := n.store.Add(old, func(others *tenant.Set) (_ *tenant.Tenant, err error) {
		if last := others.OwnedBy(ask.Owner); mayWait && last != nil && last.Joint() && !last.Leaving() {
			return nil, errNotYet // it has just asked twice, and the next try joins that share
		}
		if err := errors.Join(ctx.Err(), admit.OneMore(a.caller, ask.Owner, others)); err != nil {
			return nil, err
		}
		rooms = n.partitions.Rooms(others, false)
		if mayWait && n.betterSoon(a, others, rooms) {
			return nil, errNotYet
		}
		if gpus, err = n.place(a, others, rooms, old != nil); err != nil {
			inTheWay = others
			return nil, err
		}
		return &tenant.Tenant{Pages: new(pages.Pages), Record: a.record(gpus, n.boot)}, nil
	})
	if mayWait && !a.queues() && inTheWay != nil && client.CodeOf(err) == client.CodeNoRoom && n.parker.MakeRoomFor(ask, inTheWay) {
		return nil, errNotYet
	}
	if log := n.options.Log; log.IsLevelEnabled(logrus.DebugLevel) && !errors.Is(err, errNotYet) {
		for _, reason := range admit.Explain(ask, rooms, n.policy, gpus) {
			log.WithField("owner", ask.Owner.String()).Debug(reason)
		}
	}
	if err == nil && old != nil {
		n.shares.End(old, "its owner asked again")
	}
	return e, err
}

// betterSoon reports whether a request should wait a moment for room that is draining. One
// that has to join the queue in any case does so at once, and its place counts from then.
func (n *Node) betterSoon(a *attempt, others *tenant.Set, rooms []admit.Card) bool {
	now, _ := admit.Place(a.Ask, rooms, n.policy)
	if now == nil && a.queues() {
		return false
	}
	return admit.BetterSoon(a.Ask, now, n.partitions.Rooms(others, true), n.policy)
}

// place chooses the cards, under the store's lock. A request passes the queue if it takes the
// place of its owner's last share, or if a scheduler has chosen for it.
func (n *Node) place(a *attempt, others *tenant.Set, rooms []admit.Card, replaces bool) (gpus []share.GPU, err error) {
	takesTurn := !admit.InPod(a.Ask) && len(a.Ask.Exact) == 0
	if takesTurn && !a.waiting {
		if a.entry, err = n.queue.NewEntry(a.Queued, rooms); err != nil {
			return nil, err
		}
	}
	if takesTurn && !replaces {
		gpus, err = n.queue.Place(a.entry, others, rooms)
	} else {
		gpus, err = admit.PlaceNow(a.Ask, rooms, admit.Totals(others)[a.user()], n.policy)
	}
	if err == nil && takesTurn {
		n.queue.Started(a.entry)
	}
	return gpus, err
}

func (n *Node) edits(ctx context.Context, t *tenant.Tenant, ask client.Ask) (cdi.ContainerEdits, error) {
	switch dir := n.shares.Dir(t.Share.ID); {
	case t.Bare:
		return cdi.ContainerEdits{}, nil
	case t.Share.Owner.Kind == share.KindExec:
		return n.injector.Exec(&t.Share, dir, admit.Numbers(&t.Share, ask.Minors, n.partitions.Rooms(n.store.Tenants(), false)))
	case t.Share.Partitioned():
		card, instance, err := n.partitions.Instance(ctx, &t.Share)
		if err != nil {
			return cdi.ContainerEdits{}, err
		}
		return n.injector.PartitionEdits(ctx, t.Record, card, instance)
	default:
		return n.injector.ContainerEdits(ctx, t.Record, dir)
	}
}

// wholeCards serves a container that asks for GPUs and for no share. Nothing is booked.
func (n *Node) wholeCards(ctx context.Context, ask client.Ask) (grant client.Grant, err error) {
	n.cards.Sample(ctx)
	uuids, err := admit.WholeCards(ask, n.partitions.Rooms(n.store.Tenants(), false))
	if err == nil {
		grant.Edits, err = n.injector.WholeCardEdits(ctx, uuids)
	}
	if err == nil {
		n.options.Log.WithFields(logrus.Fields{"owner": ask.Owner.String(), "gpus": strings.Join(uuids, ",")}).Info("gave whole cards, with no share and no cap")
	}
	return grant, err
}

// recordRefusal makes an event of err, if there is one, and gives it back.
func (n *Node) recordRefusal(caller Caller, owner share.Owner, user string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	if caller.MayActFor(owner) != nil {
		n.options.Events.AddSeldom(fmt.Sprint("uid ", caller.UID), client.Event{Kind: client.EventRefused, Message: err.Error()})
		return err
	}
	n.options.Events.AddAbout(client.EventRefused, owner, user, err.Error())
	return err
}
