package node

import (
	"context"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const maxOwnerText = 1024

// Grant books a share and gives the edits that deliver it, or books nothing.
func (n *Node) Grant(_ context.Context, caller Caller, ask client.Ask) (client.Grant, error) {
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
		var uuids []string
		for _, g := range t.Share.GPUs {
			uuids = append(uuids, g.UUID)
		}
		n.log(&t.Share).WithField("gpus", strings.Join(uuids, ",")).Info("granted " + t.Share.Terms())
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
	case t.Share.Partitioned():
		grant.Edits, err = n.partitionEdits(t)
	default:
		grant.Edits, err = n.injector.Container(t.Record, dir)
	}
	if err := inject.NameForSystemd(grant.Edits.DeviceNodes); err != nil {
		n.log(&t.Share).WithError(err).Warn("`systemctl daemon-reload` may take the tenant's GPUs away; use runc 1.1.7 and systemd 240, or later")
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
	if n.options.Standalone {
		r.Compute = 0 // a default of the node's, which is for shares that it books
	}
	switch {
	case n.options.Standalone && ask.Request.Compute != 0:
		return r, refuse(client.CodeInvalid, "compute is a guarantee against other tenants, which takes the daemon; start it, or use compute-limit")
	case ask.Bare && (r.Compute != 0 || r.ComputeLimit != 0):
		return r, refuse(client.CodeInvalid, "%v has no intercept library to pace it; leave compute and compute-limit out, or run it through gpu-shared-runtime", ask.Owner)
	case len(r.Containers) > 0:
		return r, refuse(client.CodeInvalid, "%v asks for containers, which is not supported outside a pod; leave it out", ask.Owner)
	case r.Memory == (share.Memory{}) && len(ask.Exact) == 0:
		return r, refuse(client.CodeInvalid,
			"%v names no memory; give it as GPU_SHARED_MEMORY=4Gi, gpu-shared.io/memory=4Gi or --memory 4Gi, or under [defaults] in the node's config", ask.Owner)
	}
	compute := r.Compute
	for _, g := range ask.Exact {
		compute = max(compute, g.Compute)
	}
	return r, n.checkCompute(ask.Owner, compute, r.ComputeLimit)
}

func (n *Node) checkCompute(owner share.Owner, compute, limit share.Percent) error {
	if most := n.options.Config.Max.Compute; most != 0 && compute > most {
		return refuse(client.CodeInvalid, "%v asks for %v of a GPU's time, and this node guarantees %v at most (max.compute in its config); ask for less",
			owner, compute, most)
	}
	if limit != 0 && compute > limit {
		return refuse(client.CodeInvalid, "%v would be guaranteed %v of a GPU's time, but limited to %v; raise compute-limit or lower compute",
			owner, compute, limit)
	}
	return nil
}
