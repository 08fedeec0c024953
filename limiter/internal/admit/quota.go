package admit

import (
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Total is what some shares add up to, over all cards.
type Total struct {
	Memory, MemoryLimit share.Bytes
	Compute             share.Percent
	Shares              int
}

// With gives the total with one more share.
func (t Total) With(gpus []share.GPU) Total {
	for _, g := range gpus {
		t.Memory, t.MemoryLimit, t.Compute = t.Memory+g.Cap, t.MemoryLimit+max(g.Cap, g.Limit), t.Compute+g.Compute
	}
	t.Shares++
	return t
}

// Grown gives the total with one of its shares changed. What that gives up still counts.
func (t Total) Grown(was, next []share.GPU) Total {
	for i, g := range next {
		t.Memory, t.Compute = t.Memory+max(g.Cap-was[i].Cap, 0), t.Compute+max(g.Compute-was[i].Compute, 0)
		t.MemoryLimit += max(max(g.Cap, g.Limit)-max(was[i].Cap, was[i].Limit), 0)
	}
	return t
}

// Totals gives each user's. A share that is about to end does not count.
func Totals(tenants *tenant.Set) map[string]Total {
	totals := map[string]Total{}
	for _, t := range tenants.All() {
		if t.State != client.StateDraining || t.Restarts {
			totals[t.Share.User] = totals[t.Share.User].With(t.Share.GPUs)
		}
	}
	return totals
}

// Payer is whose quota a share counts against: its user, or a group of that user's.
type Payer struct {
	Name  string
	Group bool
}

func (p Payer) String() string {
	if p.Group {
		return fmt.Sprintf("group %.64q", p.Name)
	}
	return fmt.Sprintf("user %.64q", p.Name)
}

func (p *Policy) quotaOf(payer Payer) config.Quota {
	of := p.Quota
	if payer.Group {
		of = p.GroupQuota
	}
	if of == nil {
		return config.Quota{}
	}
	return of(payer.Name)
}

// Payers gives those that have a quota, among a user and the user's groups.
func (p *Policy) Payers(user string) []Payer {
	all := []Payer{{Name: user}}
	for _, group := range p.groupsOf(user) {
		all = append(all, Payer{group, true})
	}
	return slices.DeleteFunc(all, func(payer Payer) bool { return p.quotaOf(payer) == config.Quota{} })
}

// Status gives a payer's total, from those of the users, beside its quota on these cards.
func (p *Policy) Status(payer Payer, totals map[string]Total, cards []Card) client.UserStatus {
	status := client.UserStatus{User: payer.Name}
	add := func(t Total) {
		status.Memory, status.MemoryLimit = status.Memory+t.Memory, status.MemoryLimit+t.MemoryLimit
		status.Compute, status.Shares = status.Compute+t.Compute, status.Shares+t.Shares
	}
	if payer.Group {
		for user, total := range totals {
			if slices.Contains(p.groupsOf(user), payer.Name) {
				add(total)
			}
		}
	} else {
		add(totals[payer.Name])
	}
	size := func(quota *share.Memory) *share.Bytes {
		if quota == nil {
			return nil
		}
		var usable share.Bytes
		for i := range cards {
			usable += cards[i].Usable
		}
		return new(quota.Of(usable))
	}
	quota := p.quotaOf(payer)
	status.MemoryQuota, status.MemoryLimitQuota = size(quota.Memory), size(quota.MemoryLimit)
	status.ComputeQuota, status.SharesQuota = quota.Compute, quota.Shares
	return status
}

// Excess is a quota that would be passed.
type Excess struct {
	Payer       Payer
	what        string
	next, quota any
}

func (e *Excess) String() string {
	return fmt.Sprintf("%v would have %v %s, and has a quota of %v", e.Payer, e.next, e.what, e.quota)
}

// OverQuota gives nil, or the quota which a user would pass by going from its total in totals to next.
// What does not grow passes, even where the quota has been lowered meanwhile.
func (p *Policy) OverQuota(user string, totals map[string]Total, next Total, cards []Card) *Excess {
	was := totals[user]
	memory, limit, compute, shares := next.Memory-was.Memory, next.MemoryLimit-was.MemoryLimit, next.Compute-was.Compute, next.Shares-was.Shares
	for _, payer := range p.Payers(user) {
		switch u := p.Status(payer, totals, cards); {
		case u.MemoryQuota != nil && memory > max(*u.MemoryQuota-u.Memory, 0):
			return &Excess{payer, "of GPU memory", u.Memory + memory, *u.MemoryQuota}
		case u.MemoryLimitQuota != nil && limit > max(*u.MemoryLimitQuota-u.MemoryLimit, 0):
			return &Excess{payer, "of memory-limit", u.MemoryLimit + limit, *u.MemoryLimitQuota}
		case u.ComputeQuota != nil && compute > max(*u.ComputeQuota-u.Compute, 0)+Rounding:
			return &Excess{payer, "of compute", u.Compute + compute, *u.ComputeQuota}
		case u.SharesQuota != nil && shares > max(*u.SharesQuota-u.Shares, 0):
			return &Excess{payer, "shares", u.Shares + shares, *u.SharesQuota}
		}
	}
	return nil
}
