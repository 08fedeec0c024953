package admit

import (
	"cmp"
	"slices"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// MaxShares is the most that a node holds.
const MaxShares = 1024

// Review is Complete, with the checks that need the cards, and those of a pod's user and priority.
func Review(ask client.Ask, cards []Card, policy Policy) (share.Request, error) {
	policy = policy.forAsk(ask)
	asked, ofClass := ask.Request, share.Priority("")
	if InPod(ask) {
		ofClass = policy.Classes[ask.PriorityClass]
		ask.Request.Priority = cmp.Or(asked.Priority, ofClass)
	}
	r, err := Complete(ask, len(cards), policy)
	if complete := ask; err == nil && r.Memory.Auto && asked.IsZero() {
		if complete.Request = r; !canBeAuto(complete, cards) {
			return r, Refuse(client.CodeNoRequest, "%v asks for no share, and has a card that is in MIG mode or of which no part can be booked; "+
				"ask for a size, as in GPU_SHARED_MEMORY=4Gi", ask.Owner)
		}
	}
	guarantee := r.Memory
	for _, g := range ask.Exact {
		guarantee.Bytes = max(guarantee.Bytes, g.Cap)
	}
	if err == nil {
		err = policy.CheckLimit(ask.Owner, guarantee, r.MemoryLimit, asked.MemoryLimit, cards)
	}
	switch {
	case err != nil || !InPod(ask):
		return r, err
	case asked.TimeLimit != 0 && asked.TimeLimit != share.Forever:
		return r, noTimeLimit(ask.Owner)
	case ask.Namespace != "" && r.User != "" && r.User != ask.Namespace:
		return r, invalid("%v names the user %q, but a pod's user is its namespace; leave user out", ask.Owner, r.User)
	case r.Priority == ofClass:
		return r, nil
	case r.Priority == share.PriorityHigh && cmp.Or(policy.Max.Priority, policy.Defaults.Priority) != share.PriorityHigh:
		return r, invalid("%v asks for the priority high, which a pod has only through its PriorityClass ([kubernetes.priority-classes] in the node's config), "+
			"or where max.priority allows it; name such a class, or leave priority out", ask.Owner)
	}
	return r, policy.checkPriority(ask.Owner, r.Priority)
}

func noTimeLimit(owner share.Owner) error {
	return invalid("%v is in a pod, which kubelet would start again after a time-limit; leave that out, and set the pod's activeDeadlineSeconds", owner)
}

// CheckSize refuses a request for more GPUs, or for more of each candidate, than the config allows.
func (p Policy) CheckSize(ask client.Ask, candidates []Card) error {
	p = p.forAsk(ask)
	most := p.Max.Memory
	if most != (share.Memory{}) && len(candidates) > 0 && !slices.ContainsFunc(candidates, func(c Card) bool { return Part(c, ask.Request).Cap <= most.Of(c.Usable) }) {
		return invalid("%v asks for %v on a GPU, and this node allows %v (max.memory in its config); ask for less", ask.Owner, ask.Request.Memory, most)
	}
	return p.checkCount(ask.Owner, ask.Request.GPUs)
}

func (p Policy) checkCount(owner share.Owner, count int) error {
	if p.Max.GPUs != 0 && count > p.Max.GPUs {
		return invalid("%v asks for %d GPUs, and this node allows %d (max.gpus in its config); ask for fewer", owner, count, p.Max.GPUs)
	}
	return nil
}

// defaultsFor gives those of the node's defaults that suit a request.
func defaultsFor(ask client.Ask, cards int, defaults share.Request) share.Request {
	asked, isolation := ask.Request, cmp.Or(ask.Request.Isolation, defaults.Isolation)
	sized := cmp.Or(asked.Memory, defaults.Memory) != share.Memory{} || asked.Compute+defaults.Compute > 0
	switch {
	case len(ask.Exact) > 0:
		return defaults.Only(share.ClaimDefault)
	case ask.Owner.Kind == share.KindProcess:
		return share.Request{Memory: share.Memory{Auto: true}, ComputeLimit: defaults.ComputeLimit, Priority: defaults.Priority}
	case asked.Memory.Auto:
		defaults.Compute, defaults.MemoryLimit, defaults.GPUs, defaults.Isolation = 0, share.Memory{}, 0, ""
	case isolation == share.IsolationNone && (asked.Isolation != "" || asked.Memory == share.Memory{} && asked.Compute == 0):
		defaults = share.Request{Memory: share.Memory{Percent: 100}, Isolation: isolation, GPUs: defaults.GPUs, Devices: defaults.Devices, Wait: defaults.Wait}
	case !sized && isolation != share.IsolationMIG:
		defaults.Memory.Auto = true
	case isolation == share.IsolationNone || defaults.Memory.Auto && asked.Compute > 0:
		defaults.Memory, defaults.Isolation = share.Memory{}, "" // the request has a size of its own
	}
	if defaults.Memory.Auto && asked.Memory == (share.Memory{}) {
		defaults.MemoryLimit = share.Memory{} // that default is for borrowing
		if asked.IsZero() {
			defaults.Wait = nil // it needs no room, and its engine must not be held up
		}
	}
	if namesCards(ask, cards) {
		defaults.GPUs, defaults.Devices = 0, nil // the owner has named both
	}
	return defaults
}

// Complete fills a request from the node's defaults, and refuses what the node cannot enforce.
func Complete(ask client.Ask, cards int, policy Policy) (share.Request, error) {
	if ask.Owner.Kind == share.KindContainer && ask.Request.IsZero() && len(ask.Exact) == 0 && !ask.HasGPUs && !config.GivesShares(policy.Defaults) {
		return share.Request{}, Refuse(client.CodeNoRequest, "%v asks for no share, and this node has no [defaults]", ask.Owner)
	}
	r := ask.Request.Or(share.Request{GPUs: max(ask.Count, 0)}).Or(defaultsFor(ask, cards, policy.Defaults)).Or(share.Request{OnOverrun: share.KillProcess})
	if r.Memory == (share.Memory{}) {
		r.Memory.Percent = r.Compute
	}
	if policy.Standalone {
		r = r.Without(share.NeedsDaemon) // defaults of the node's, which are for shares that the daemon books
	}
	if ask.NoLibrary || ask.Request.Isolation == share.IsolationMIG {
		r.MemoryLimit, r.ParkAfter = ask.Request.MemoryLimit, ask.Request.ParkAfter // a default is for those that can use it
	}
	if r.ParkAfter == share.Forever {
		r.ParkAfter = 0
	}
	if InPod(ask) {
		r.Wait, r.TimeLimit = nil, 0
	} else if ask.Request.TimeLimit == 0 {
		r.TimeLimit = min(cmp.Or(policy.Defaults.TimeLimit, share.Forever), cmp.Or(policy.Max.TimeLimit, share.Forever))
		if r.TimeLimit == share.Forever {
			r.TimeLimit = 0
		}
	}
	needsDaemon := needing(share.NeedsDaemon, ask.Request)
	needsLibrary := needing(share.NeedsLibrary, ask.Request.Or(r.Without(share.Modifier)))
	switch {
	case policy.Standalone && needsDaemon != "":
		return r, invalid("%s bears on other tenants, which takes the daemon; start it, or leave %[1]s out "+
			"(memory and compute-limit need no daemon)", needsDaemon)
	case r.Isolation == share.IsolationNone && (needsLibrary != "" || r.Memory != share.Memory{Percent: 100}):
		return r, invalid("%v asks for isolation=none, which gives whole cards and cannot enforce %s; leave one of the two out", ask.Owner, cmp.Or(needsLibrary, "memory"))
	case r.Memory.Auto && (policy.Standalone || ask.NoLibrary || len(ask.Exact) > 0):
		return r, invalid("%v names no memory, and memory=auto takes the daemon and the intercept library; give a size, as in --memory 4Gi or GPU_SHARED_MEMORY=4Gi", ask.Owner)
	case ask.NoLibrary && needsLibrary != "":
		return r, invalid("%v has no intercept library, which %s needs; leave %[2]s out, or run it through gpu-shared-runtime", ask.Owner, needsLibrary)
	case len(r.Containers) > 0:
		return r, invalid("%v asks for containers, which is not supported outside a pod; leave it out", ask.Owner)
	case r.Memory == (share.Memory{}) && len(ask.Exact) == 0:
		return r, invalid("%v names no memory; give it as GPU_SHARED_MEMORY=4Gi, gpu-shared.io/memory=4Gi or --memory 4Gi, "+
			"or under [defaults] in the node's config", ask.Owner)
	}
	compute := r.Compute
	for _, g := range ask.Exact {
		compute = max(compute, g.Compute)
	}
	return r, policy.checkCompute(ask.Owner, compute, r.ComputeLimit)
}

// Unguaranteed gives a complete request as it is granted to a user who may not book in advance. Its size becomes the most that it may book.
func Unguaranteed(ask client.Ask, r share.Request, cards int) (share.Request, error) {
	if r.Memory.Auto {
		ask.Request.MemoryLimit = share.Memory{} // it is only a ceiling
	}
	needs := needing(share.NeedsDaemon, ask.Request)
	if r.Isolation == share.IsolationMIG || r.Isolation == share.IsolationNone {
		needs = "isolation=" + string(r.Isolation)
	}
	if needs != "" {
		return r, Refuse(client.CodeForbidden, "%s is only for root and the group gpu-shared; leave it out, or join the group and log in again", needs)
	}
	if r.Compute, r.Wait = 0, nil; r.Memory.Auto {
		return r, nil
	}
	if r.Memory, r.MemoryLimit = (share.Memory{Auto: true}), r.Memory; !namesCards(ask, cards) {
		r.GPUs = max(r.GPUs, 1)
	}
	return r, nil
}

// needing gives a key of r that has such a need, or "". A value that turns its feature off needs nothing.
func needing(need share.Trait, r share.Request) string {
	if r.Priority == share.PriorityNormal {
		r.Priority = ""
	}
	if r.ParkAfter == share.Forever {
		r.ParkAfter = 0
	}
	return cmp.Or(r.Only(need).Given()...)
}

// InPod reports whether Kubernetes makes a request.
func InPod(ask client.Ask) bool {
	return ask.Namespace != "" || !ask.Owner.Kind.OnHost() && ask.Owner.Kind != share.KindContainer
}

// CheckLimit refuses a memory-limit that is below the guarantee on every card, or above what the node allows
// on any. asked is the limit that the request itself gives: a default that is too low only means no borrowing.
func (p Policy) CheckLimit(owner share.Owner, guarantee, limit, asked share.Memory, cards []Card) error {
	if limit == (share.Memory{}) {
		return nil
	}
	if asked != (share.Memory{}) && !slices.ContainsFunc(cards, func(c Card) bool { return c.Usable > 0 && limit.Of(c.Usable) >= guarantee.Of(c.Usable) }) &&
		slices.ContainsFunc(cards, func(c Card) bool { return c.Usable > 0 }) {
		return invalid("%v would be guaranteed %v of memory, but limited to %v; raise memory-limit or lower memory", owner, guarantee, limit)
	}
	key, most := "memory-limit", p.Max.MemoryLimit
	if most == (share.Memory{}) {
		key, most = "memory", p.Max.Memory
	}
	if most != (share.Memory{}) && slices.ContainsFunc(cards, func(c Card) bool { return min(limit.Of(c.Usable), c.Usable) > most.Of(c.Usable) }) {
		return invalid("%v asks for a memory-limit of %v, and this node allows %v (max.%s in its config); ask for less", owner, limit, most, key)
	}
	return nil
}

// CheckTerms refuses a priority or a time limit that only root may have.
func (p Policy) CheckTerms(owner share.Owner, r share.Request) error {
	if most := p.Max.TimeLimit; most != 0 && r.TimeLimit > most {
		return invalid("%v asks for the time-limit %s, and this node allows its user %s (max.time-limit in its config); ask for that or less",
			owner, share.FormatTime(r.TimeLimit), share.FormatTime(most))
	}
	return p.checkPriority(owner, r.Priority)
}

func (p Policy) checkPriority(owner share.Owner, priority share.Priority) error {
	if most := p.Max.Priority; most != "" && priority != "" && priority.Rank() > most.Rank() {
		return invalid("%v asks for the priority %s, and this node allows its user %s at most (max.priority in its config); ask for that",
			owner, priority, most)
	}
	return nil
}

func (p Policy) checkCompute(owner share.Owner, compute, limit share.Percent) error {
	if most := p.Max.Compute; most != 0 && compute > most {
		return invalid("%v asks for %v of a GPU's time, and this node guarantees %v at most (max.compute in its config); ask for less", owner, compute, most)
	}
	if limit != 0 && compute > limit {
		return invalid("%v would be guaranteed %v of a GPU's time, but limited to %v; raise compute-limit or lower compute", owner, compute, limit)
	}
	return nil
}

// OneMore refuses a share that would be a process's second, or with which one user would crowd out the others.
func OneMore(caller Caller, owner share.Owner, tenants *tenant.Set) error {
	const mostPerUser = MaxShares / 2
	own := 0
	for _, t := range tenants.All() {
		if owner.Kind.OnHost() && t.Share.Owner.Kind == owner.Kind && t.Caller == caller.Process && !t.Leaving() {
			return invalid("this process already has share %s; use that one", t.Share.ID)
		}
		if t.UID == caller.UID && !caller.Admin {
			own++
		}
	}
	if own >= mostPerUser {
		return invalid("uid %d has %d shares, which is the most for one user; wait for some to end", caller.UID, own)
	}
	return nil
}
