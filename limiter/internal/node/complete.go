package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/users"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// complete fills in the node's defaults, the owner's name and the user.
func (n *Node) complete(ctx context.Context, a *attempt) error {
	user, errUser := n.userOf(ctx, a.caller, a.Ask)
	policy := n.policy()
	if errUser == nil && policy.Groups != nil && a.Ask.Namespace == "" {
		if err := n.users.LookUpGroups(ctx, user.Name); err != nil {
			errUser = cmp.Or(ctx.Err(), admit.Refuse(client.CodeInternal, "looking up the groups of user %q: %v; check `id`", user.Name, err))
		}
	}
	policy = policy.For(user.Name)
	request, err := admit.Review(a.Ask, n.rooms(), policy)
	if errUser != nil && client.CodeOf(err) != client.CodeNoRequest {
		return errUser
	}
	if err == nil && !a.caller.Admin && !a.caller.Member {
		if !request.Memory.Auto {
			a.grant.Warning = fmt.Sprintf("%v is a cap, but no guarantee: outside the group gpu-shared, memory is booked only as it is allocated", request.Memory)
		}
		request, err = admit.Unguaranteed(a.Ask, request, len(n.cards))
	}
	if err != nil {
		return err
	}
	a.Ask.Owner.Name = cmp.Or(request.Name, a.Ask.Owner.Name)
	a.Ask.Request, a.UserID, a.complete = request, user.UID, true
	a.Ask.Request.User, a.Ask.Command, a.Ask.Image = user.Name, shorten(a.Ask.Command), shorten(a.Ask.Image)
	if mayPassMax(a.caller, a.Ask) || admit.InPod(a.Ask) {
		return nil
	}
	return policy.CheckTerms(a.Ask.Owner, request)
}

// mayPassMax is for root. Root runs the engines for everyone, so for a container it is the user that counts.
func mayPassMax(caller Caller, ask client.Ask) bool {
	if ask.Owner.Kind.OnHost() && caller.Admin {
		return true
	}
	return ask.Request.User == users.Root
}

func shorten(s string) string {
	const most = 256
	return strings.ToValidUTF8(s[:min(len(s), most)], "?")
}

// userOf gives whose quota pays for a request.
func (n *Node) userOf(ctx context.Context, caller Caller, ask client.Ask) (user users.User, err error) {
	named := ask.Request.User
	switch {
	case n.options.Standalone:
		return users.User{Name: named}, nil
	case ask.Namespace != "":
		return users.User{Name: ask.Namespace}, nil
	case named != "":
		user, err = n.users.ByName(ctx, named)
	case ask.Owner.Kind.OnHost() || !caller.Admin:
		user, err = n.users.ByID(ctx, caller.UID)
	default:
		user.Name = users.Root
	}
	switch {
	case errors.Is(err, users.ErrUnknown):
		return user, admit.Refuse(client.CodeInvalid, "%v names the user %q, but %v; write a login name that `getent passwd` knows", ask.Owner, named, err)
	case err != nil:
		return user, cmp.Or(ctx.Err(), admit.Refuse(client.CodeInternal, "looking up the user of %v: %v; check `getent passwd`", ask.Owner, err))
	case !caller.Admin && user.UID != caller.UID:
		return user, admit.Refuse(client.CodeForbidden, "only root may take a share for another user, such as %q; leave user out", named)
	}
	return user, nil
}

// user gives "" until the request's own word on it has been checked.
func (a *attempt) user() string {
	if !a.complete {
		return ""
	}
	return a.Ask.Request.User
}

// record gives the share that a complete request gets on those cards.
func (a *attempt) record(gpus []share.GPU, boot string) ledger.Record {
	ask, whole := a.Ask, a.Ask.Request.Isolation == share.IsolationNone
	r := ledger.Record{
		Share: share.Share{
			ID: a.ID, Owner: ask.Owner, GPUs: gpus, Auto: ask.Request.Memory.Auto, Created: time.Now(), User: a.user(),
			ComputeLimit: ask.Request.ComputeLimit, OnOverrun: ask.Request.OnOverrun, Priority: ask.Request.Priority,
			ParkAfterSeconds: ask.Request.ParkAfter.Seconds(), Pod: share.Pod{Namespace: ask.Namespace, Name: shorten(ask.Pod), Container: shorten(ask.Container)},
		},
		Boot: boot, UID: a.UID, UserID: a.UserID, Caller: a.Caller, Command: ask.Command, Image: ask.Image,
		Detached: ask.Detached, NoLibrary: ask.NoLibrary || whole, WholeCards: whole, Restarts: ask.Restarts, InPod: admit.InPod(ask),
	}
	r.Share.SetTimeLimit(ask.Request.TimeLimit)
	r.Lends = !r.NoLibrary && !r.Share.Partitioned()
	if a.resumed {
		r.Waited = time.Since(a.Since)
	}
	return r
}
