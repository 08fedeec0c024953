package admit

import (
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Caller is who makes a call.
type Caller struct {
	UID     int
	Process proc.ID
	// Admin may change anything. Any other user may take shares for its own processes, but only a Member gets a guarantee, or may change one.
	Admin  bool
	Member bool
}

const maxOwnerText = 1024

var kinds = []share.Kind{share.KindContainer, share.KindExec, share.KindPod, share.KindAllotment, share.KindClaim}

// MayActFor refuses a caller who may not take a share for that owner.
func (c Caller) MayActFor(owner share.Owner) error {
	switch {
	case !slices.Contains(kinds, owner.Kind):
		return invalid("no owner is of the kind %.64q; the kinds are %v", owner.Kind, kinds)
	case owner.Kind != share.KindExec && owner.Kind != share.KindContainer && !c.Admin:
		return Refuse(client.CodeForbidden, "only root may take a share for a pod")
	case owner.ID == "" || len(owner.ID) > maxOwnerText || len(owner.Name) > maxOwnerText:
		return invalid("an owner needs an id, and its id and name may each be %d bytes at most", maxOwnerText)
	}
	return nil
}

// MayAsk refuses a request that this caller may not make, whatever room there is.
func (c Caller) MayAsk(ask client.Ask) error {
	if err := c.MayActFor(ask.Owner); err != nil {
		return err
	}
	switch kind := ask.Owner.Kind; {
	case (ask.NoLibrary || ask.Detached || ask.Restarts || ask.HasGPUs) && kind != share.KindContainer:
		return invalid("bare, detached, restarts and hasGPUs are only for a container; leave them out")
	case !c.Admin && (ask.NoLibrary || ask.Restarts || ask.Existing || ask.Namespace != "" || len(ask.Exact) > 0 || ask.PodPriority != 0):
		return Refuse(client.CodeForbidden, "bare, restarts, existing, namespace, exact and podPriority are only for root; leave them out")
	case ask.Namespace != "" && kind == share.KindExec || len(ask.Namespace) > maxOwnerText:
		return invalid("namespace is only for Kubernetes, and may be %d bytes at most", maxOwnerText)
	case len(ask.Exact) > 0 && kind == share.KindExec:
		return invalid("exact is not for an exec; name its cards in the request's devices")
	case c.Process.PID == 0 && kind != share.KindAllotment && kind != share.KindClaim:
		return Refuse(client.CodeForbidden, "the daemon cannot see the calling process; run the daemon in the host's pid namespace")
	}
	return nil
}

// MayChange refuses a caller who is neither root nor the share's own user.
func (c Caller) MayChange(t *tenant.Tenant) error {
	if c.Owns(t.UID) {
		return nil
	}
	return NotYours(t.Share.ID)
}

// Owns reports whether the caller is root, or is the uid that asked for a share.
func (c Caller) Owns(uid int) bool {
	return c.Admin || c.UID == uid
}

// NotYours refuses a change to another user's share.
func NotYours(id share.ID) error {
	return Refuse(client.CodeForbidden, "share %s is not yours to change; run this as root", id)
}

// MayStop reports whether the caller is root, asked for a share, or is its user.
func (c Caller) MayStop(uid, userID int) bool {
	return c.Owns(uid) || c.UID == userID
}
