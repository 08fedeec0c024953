package admit

import (
	"fmt"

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

// User gives a user's total beside the quota on these cards.
func (p Policy) User(user string, total Total, cards []Card) client.UserStatus {
	status := client.UserStatus{User: user, Memory: total.Memory, MemoryLimit: total.MemoryLimit, Compute: total.Compute, Shares: total.Shares}
	if p.Quota == nil {
		return status
	}
	quota := p.Quota(user)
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
	status.MemoryQuota, status.MemoryLimitQuota = size(quota.Memory), size(quota.MemoryLimit)
	status.ComputeQuota, status.SharesQuota = quota.Compute, quota.Shares
	return status
}

// OverQuota gives nil, or a function that names the quota which a user would pass by going from one total to another.
// What does not grow passes, even where the quota has been lowered meanwhile.
func (p Policy) OverQuota(user string, was, next Total, cards []Card) (say func() string) {
	over := func(what string, next, quota any) func() string {
		return func() string {
			return fmt.Sprintf("user %.64q would have %v %s, and has a quota of %v", user, next, what, quota)
		}
	}
	switch u := p.User(user, next, cards); {
	case u.MemoryQuota != nil && next.Memory > max(*u.MemoryQuota, was.Memory):
		return over("of GPU memory", next.Memory, *u.MemoryQuota)
	case u.MemoryLimitQuota != nil && next.MemoryLimit > max(*u.MemoryLimitQuota, was.MemoryLimit):
		return over("of memory-limit", next.MemoryLimit, *u.MemoryLimitQuota)
	case u.ComputeQuota != nil && next.Compute > max(*u.ComputeQuota, was.Compute)+Rounding:
		return over("of compute", next.Compute, *u.ComputeQuota)
	case u.SharesQuota != nil && next.Shares > max(*u.SharesQuota, was.Shares):
		return over("shares", next.Shares, *u.SharesQuota)
	}
	return nil
}
