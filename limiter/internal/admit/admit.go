// Package admit decides what a request gets: cards and a cap on each, or a refusal.
// Every function takes values and returns values, so it may run under any lock.
package admit

import (
	"cmp"
	"errors"
	"fmt"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Card is what placement needs to know of a GPU.
type Card struct {
	Index int
	Minor int
	Bus   uint64
	UUID  string
	// Label names the card in a message.
	Label string
	// Model is its name in NVML, and Distances is as in client.GPUStatus.
	Model     string
	Distances []int
	// Problem is why the card takes no shares, if it doesn't. Cordoned means that a cordon is the only reason.
	Problem  string
	Cordoned bool
	// Reserve is set aside for processes with no share, and is not in Usable.
	Reserve share.Bytes
	Usable  share.Bytes
	Booked  share.Bytes
	// Others is the memory in use that no cap covers, mostly by processes with no share.
	Others share.Bytes
	// Compute is the GPU time that is already guaranteed.
	Compute share.Percent
	// Waking and WakingCompute are for the parked tenants that wait to come back, before any request.
	Waking        share.Bytes
	WakingCompute share.Percent
	// Borrowed is what its tenants hold past their guarantees, and could be taken back from them.
	Borrowed share.Bytes
	// Unused is what its tenants do not hold, booked or not. Only a plan fills it in.
	Unused share.Bytes
	// Unsettled means that it may have more to give in a moment than can be told now.
	Unsettled bool
	// Load is the part of the last seconds in which it ran kernels.
	Load share.Percent

	// MIG is set if the card is in MIG mode. It then gives only Partitions.
	MIG        *mig.Layout
	Partitions []mig.Option
}

// Rounding is how far a sum of percentages may be out.
const Rounding = 1e-6

// Free is the most that one more share can have. It is below 0 where more is promised than the card has.
func (c *Card) Free() share.Bytes {
	if c.Problem != "" {
		return 0
	}
	if c.MIG != nil {
		largest, _ := mig.Largest(c.Partitions)
		return largest.Profile.Memory
	}
	return c.Balance()
}

// FreeFor is Free for a share that has booked some of the card already. One that books as it
// allocates is at work there, and goes on where no new share may start. Any goes on under a cordon.
func (c *Card) FreeFor(s *share.Share) share.Bytes {
	if (s.Auto || c.Cordoned) && s.Cap(c.UUID) > 0 && c.MIG == nil {
		return c.Balance()
	}
	return c.Free()
}

// Capacity is what processes with no share leave for shares.
func (c *Card) Capacity() share.Bytes {
	return c.Usable - max(c.Others-c.Reserve, 0)
}

// Balance is Free for a healthy card that is not partitioned.
func (c *Card) Balance() share.Bytes {
	return c.Capacity() - c.Booked - c.Waking
}

// Book counts a share as granted. Which partitions are left is known only once its own is in the store.
func (c *Card) Book(g share.GPU) {
	c.Booked, c.Compute, c.Partitions, c.Unsettled = c.Booked+g.Cap, c.Compute+g.Compute, nil, c.Unsettled || c.MIG != nil
}

// Guarantees reports whether the card has that much of its time left to promise.
func (c *Card) Guarantees(compute share.Percent) bool {
	return compute == 0 || c.Compute+c.WakingCompute+compute <= 100+Rounding
}

// Policy is what the node's config says about admission.
type Policy struct {
	// Pack is for every request, and PackPods for those of Kubernetes.
	Pack, PackPods bool
	// Max is the node's, and a user's after For. MaxOf may be nil.
	Max   share.Request
	MaxOf func(user string, groups []string) share.Request
	// Defaults fill in what a request leaves out.
	Defaults share.Request
	// Quota and GroupQuota may be nil.
	Quota, GroupQuota func(name string) config.Quota
	// Groups gives those of a user's groups that the config names. It must not block, and may be nil.
	Groups func(user string) []string
	// Classes are the priorities of pods, by the name of their PriorityClass.
	Classes map[string]share.Priority
	// Standalone is for a node that lives inside one exec, and knows of no other share.
	Standalone bool
}

// PolicyOf reads a daemon's from its config.
func PolicyOf(c config.Config) Policy {
	p := Policy{
		Pack: c.Pack, PackPods: !c.SpreadPods, Max: c.Max, Defaults: c.Defaults,
		Quota: c.QuotaOf, GroupQuota: c.QuotaOfGroup, Classes: c.Kubernetes.Priorities,
	}
	if len(c.UserMax)+len(c.GroupMax) > 0 {
		p.MaxOf = c.MaxOf
	}
	return p
}

// For gives the policy with one user's maxima. A second call changes nothing.
func (p Policy) For(user string) Policy {
	if p.MaxOf != nil {
		p.Max, p.MaxOf = p.MaxOf(user, p.groupsOf(user)), nil
	}
	return p
}

func (p Policy) forAsk(ask client.Ask) Policy {
	return p.For(cmp.Or(ask.Namespace, ask.Request.User))
}

func (p *Policy) groupsOf(user string) []string {
	if p.Groups == nil {
		return nil
	}
	return p.Groups(user)
}

func (p Policy) packs(ask client.Ask) bool {
	return (p.Pack || p.PackPods && InPod(ask)) && !ask.Request.Memory.Auto
}

// Most gives the largest cap that the policy allows on a card.
func (p Policy) Most(c Card) share.Bytes {
	if p.Max.Memory == (share.Memory{}) {
		return c.Usable
	}
	return min(p.Max.Memory.Of(c.Usable), c.Usable)
}

// Fits reports whether a card has room for a soft share.
func (p Policy) Fits(c Card, g share.GPU) bool {
	return c.MIG == nil && c.Usable > 0 && g.Cap <= min(max(c.Free(), 0), p.Most(c)) && c.Guarantees(g.Compute)
}

// Refuse gives an error that the API sends with that code.
func Refuse(code client.Code, format string, args ...any) error {
	return &client.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// AsError gives an error as the API reports it. One that has no code is internal.
func AsError(err error) *client.Error {
	if known, ok := errors.AsType[*client.Error](err); ok {
		return known
	}
	return &client.Error{Code: client.CodeInternal, Message: err.Error()}
}

func invalid(format string, args ...any) error {
	return Refuse(client.CodeInvalid, format, args...)
}
