package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/lifecycle"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/schedule"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// fullDiskPause is how long a request that waits leaves a full disk alone.
const fullDiskPause = time.Second / 2

// attempt is one call for a share.
type attempt struct {
	caller Caller
	// Queued has the request. Once complete is set, that has the node's defaults and its user.
	ledger.Queued
	complete bool
	// resumed means that an earlier call left it in the queue.
	resumed bool
	// grant is its answer.
	grant client.Grant
}

// namesOwner reports whether the owner's id may be believed. Any other is the caller's own word, and gives no claim on an earlier share.
func (a *attempt) namesOwner() bool {
	return a.caller.Admin && !a.Ask.Owner.Kind.OnHost()
}

// Grant books a share and gives the edits that deliver it, or books nothing. It waits for room that is
// on its way. A request that is in the queue gets CodeQueued after a while, and is then made again.
func (n *Node) Grant(ctx context.Context, caller Caller, ask client.Ask) (client.Grant, error) {
	if err := caller.MayAsk(ask); err != nil {
		return client.Grant{}, n.recordRefusal(caller, ask.Owner, "", err)
	}
	return n.answer(ctx, caller, ask)
}

// answer is Grant for a request that the caller may make.
func (n *Node) answer(ctx context.Context, caller Caller, ask client.Ask) (client.Grant, error) {
	a := &attempt{caller: caller, Queued: ledger.Queued{Version: ledger.Version, Boot: n.boot, ID: ledger.NewID(), Ask: ask, UID: caller.UID, Caller: caller.Process, Since: time.Now()}}
	err := n.grant(ctx, a)
	grant := a.grant
	if code := client.CodeOf(err); code == client.CodeNoRequest || code == client.CodeNotFound || code == client.CodeQueued {
		return grant, err // these only answer a question
	} else if err != nil && a.resumed && !admit.InPod(a.Ask) {
		return grant, err // leave has recorded it
	} else if err != nil {
		return grant, n.recordRefusal(caller, a.Ask.Owner, a.user(), err)
	}
	if err := inject.NameForSystemd(grant.Edits.DeviceNodes); err != nil {
		n.shares.LogOf(&grant.Share).WithError(err).Warn("`systemctl daemon-reload` may take the tenant's GPUs away; use runc 1.1.7 and systemd 240, or later")
	}
	grant.CUDA = n.driver.CUDA
	return grant, nil
}

func (n *Node) grant(ctx context.Context, a *attempt) error {
	done, err := n.oneAtATime(ctx, a)
	if err != nil {
		return err
	}
	defer done()
	w := n.reattach(a)
	a.resumed = w != nil
	if a.resumed && !w.IsPod() {
		a.Queued, a.complete = w.Queued, true
		if t := n.store.Tenants().Get(w.ID); t != nil { // the last daemon ended before it could answer
			n.leave(w, nil)
			return n.deliver(ctx, a, t)
		}
	} else if answered, err := n.begin(ctx, a); answered || err != nil {
		return err
	} else if w, err = n.join(a, w); err != nil {
		return err
	}
	for {
		d, stays, err := n.turn(ctx, a, w)
		if err == nil {
			err = n.book(ctx, a, nil, func(rooms []admit.Card) ([]share.GPU, error) {
				// A card may have failed, or changed its mode, since the plan.
				exact := a.Ask
				exact.Exact = d.Start
				return admit.Place(exact, rooms, n.policy())
			})
			if client.CodeOf(err) == client.CodeNoRoom {
				n.line.Return(w)
				continue
			}
			if diskIsFull := errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT); diskIsFull && w.Waits {
				stays, err = true, n.waitForDisk(d, err)
			}
		}
		switch {
		case stays || client.CodeOf(err) == client.CodeQueued:
		case a.resumed && !w.IsPod():
			n.leave(w, err)
		default:
			n.leave(w, nil)
		}
		return err
	}
}

// waitForDisk gives the answer for a request that has room on a card, and none in the state folder.
func (n *Node) waitForDisk(d schedule.Decision, full error) error {
	time.Sleep(fullDiskPause)
	n.line.Return(d.Waiter)
	if until := d.Until(); d.IsPod() || !until.IsZero() && time.Now().After(until) {
		n.leave(d.Waiter, full)
		return full
	}
	n.options.Events.AddSeldom("queue", client.Event{Kind: client.EventWarning, Message: fmt.Sprintf("no request can start: %v", full)})
	return &client.Error{Code: client.CodeQueued, Waiter: new(waiterOf(d)), Message: fmt.Sprintf("%v goes on waiting: %v", d.Ask.Owner, full)}
}

// oneAtATime waits until the owner has no other call of Grant open.
func (n *Node) oneAtATime(ctx context.Context, a *attempt) (done func(), err error) {
	var key any = share.Owner{Kind: a.Ask.Owner.Kind, ID: a.Ask.Owner.ID}
	if !a.namesOwner() {
		key = a.Caller
	}
	for mine := make(chan struct{}); ; {
		other, taken := n.asking.LoadOrStore(key, mine)
		if !taken {
			return func() { n.asking.Delete(key); close(mine) }, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// begin completes a request, and answers it if it needs no more room than its owner has.
func (n *Node) begin(ctx context.Context, a *attempt) (answered bool, err error) {
	old, err := n.lastShare(ctx, a)
	if old != nil {
		defer old.Close()
	}
	switch {
	case err != nil:
		return false, err
	case old != nil && old.SharedByPod() && !old.Leaving():
		return true, n.deliver(ctx, a, old.Tenant)
	case a.Ask.Existing:
		return false, admit.Refuse(client.CodeNotFound, "%v has no share", a.Ask.Owner)
	}
	if err := cmp.Or(n.complete(ctx, a), admit.OneMore(a.caller, a.Ask.Owner, n.store.Tenants())); err != nil {
		return false, err
	}
	if r := a.Ask.Request; !r.Memory.Auto || r.GPUs > 0 { // or else it has no room to find, and no card to choose
		n.cards.Sample(ctx)
	}
	if old == nil || old.State != client.StateBooked && old.State != client.StateRestarting {
		return false, nil // any other ends by itself
	}
	err = n.book(ctx, a, old, func(rooms []admit.Card) ([]share.GPU, error) {
		return admit.Again(a.Ask, old.Tenant, rooms, n.policy())
	})
	if !errors.Is(err, admit.ErrNeedsMore) {
		return true, err
	}
	n.shares.End(old, "its owner asked again")
	return false, nil
}

// lastShare opens an owner's last share, if there is one. That of a container which restarts has drained by then.
func (n *Node) lastShare(ctx context.Context, a *attempt) (*store.Edit, error) {
	draining, stop := context.WithTimeout(ctx, lifecycle.DrainTimeout)
	defer stop()
	for a.namesOwner() {
		last := n.store.Tenants().OwnedBy(a.UID, a.Ask.Owner)
		if last == nil {
			break
		}
		t, unchanged, done := n.store.Watch(draining, last.Share.ID)
		if t != nil && t.Restarts && (t.Live() || t.State == client.StateDraining) && t.Gone(proc.ID{}) && draining.Err() == nil {
			<-unchanged.Done()
		} else if old, err := n.store.Edit(ctx, last.Share.ID); !errors.Is(err, store.ErrEnded) {
			done()
			return old, err
		}
		done()
	}
	return nil, nil
}

// book makes the share that place gives under the store's lock. It replaces old, if that is not nil.
func (n *Node) book(ctx context.Context, a *attempt, old *store.Edit, place func([]admit.Card) ([]share.GPU, error)) error {
	var rooms []admit.Card
	e, err := n.store.Add(old, func(others *tenant.Set) (*tenant.Tenant, error) {
		rooms = n.partitions.Rooms(others, false)
		gpus, err := place(rooms)
		if err := cmp.Or(ctx.Err(), admit.OneMore(a.caller, a.Ask.Owner, others), err); err != nil {
			return nil, err
		}
		return &tenant.Tenant{Pages: new(pages.Pages), Record: a.record(gpus, n.boot)}, nil
	})
	if err != nil {
		return err
	}
	defer e.Close()
	if old != nil {
		n.shares.End(old, "its owner asked again")
	}
	n.logChoice(a, rooms, e.Share.GPUs)
	if err := n.shares.Prepare(ctx, e, func(t *tenant.Tenant) error { return n.deliver(ctx, a, t) }); err != nil {
		return err
	}
	var uuids []string
	for _, g := range e.Share.GPUs {
		uuids = append(uuids, g.UUID)
	}
	n.shares.LogOf(&e.Share).WithField("gpus", strings.Join(uuids, ",")).Info("granted " + e.Share.Terms())
	return nil
}

func (n *Node) logChoice(a *attempt, rooms []admit.Card, gpus []share.GPU) {
	if log := n.options.Log; log.IsLevelEnabled(logrus.DebugLevel) {
		for _, reason := range admit.Explain(a.Ask, rooms, n.policy(), gpus) {
			log.WithField("owner", a.Ask.Owner.String()).Debug(reason)
		}
	}
}

func (n *Node) deliver(ctx context.Context, a *attempt, t *tenant.Tenant) (err error) {
	a.grant.Share, a.grant.WholeCards = t.Share, t.WholeCards
	n.booker.Introduce(t)
	a.grant.Edits, err = n.edits(ctx, t, a.Ask)
	return err
}

func (n *Node) edits(ctx context.Context, t *tenant.Tenant, ask client.Ask) (cdi.ContainerEdits, error) {
	switch dir := n.shares.Dir(t.Share.ID); {
	case t.Share.Owner.Kind == share.KindExec:
		numbers := admit.Numbers(&t.Share, ask.Minors, n.rooms())
		t.Pages.SetNumbers(numbers)
		return n.injector.Exec(t.Record, dir, numbers, ask.Masked)
	case t.WholeCards:
		return n.injector.WholeCardEdits(ctx, t.Record)
	case t.NoLibrary || t.Share.Owner.Kind == share.KindProcess:
		return cdi.ContainerEdits{}, nil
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

// recordRefusal makes an event of err, if there is one, and gives it back.
func (n *Node) recordRefusal(caller Caller, owner share.Owner, user string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	if !caller.Admin && !caller.Member {
		n.options.Events.AddSeldom(fmt.Sprint("uid ", caller.UID), client.Event{Kind: client.EventRefused, Message: err.Error()})
		return err
	}
	n.options.Events.AddAbout(client.EventRefused, owner, user, err.Error())
	return err
}
