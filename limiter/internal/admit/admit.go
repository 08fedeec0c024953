// Package admit decides what a request gets: cards and a cap on each, or a refusal.
// Every function takes values and returns values, so it may run under the store's lock.
package admit

import (
	"fmt"
	"slices"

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
	// Problem is why the card takes no shares, if it doesn't.
	Problem string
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
	// Caps are those of its shares, of which Booked is the sum.
	Caps []share.Bytes
	// Load is the part of the last seconds in which it ran kernels.
	Load share.Percent

	// MIG is set if the card is in MIG mode. It then gives only Partitions.
	MIG        *mig.Layout
	Partitions []mig.Option
}

// Free is the most that one more share can have.
func (c Card) Free() share.Bytes {
	if c.Problem != "" {
		return 0
	}
	if c.MIG != nil {
		largest, _ := mig.Largest(c.Partitions)
		return largest.Profile.Memory
	}
	return max(c.balance(), 0)
}

// balance is below 0 where more is promised than the card has.
func (c Card) balance() share.Bytes {
	return c.Usable - c.Booked - c.Waking - max(c.Others-c.Reserve, 0)
}

// book counts a share as granted. Which partitions are left is known only once its own is made.
func (c *Card) book(g share.GPU) {
	c.Booked, c.Compute, c.Caps, c.Partitions = c.Booked+g.Cap, c.Compute+g.Compute, append(slices.Clip(c.Caps), g.Cap), nil
}

// Guarantees reports whether the card has that much of its time left to promise.
func (c Card) Guarantees(compute share.Percent) bool {
	const rounding = 1e-6
	return compute == 0 || c.Compute+c.WakingCompute+compute <= 100+rounding
}

// Policy is what the node's config says about admission.
type Policy struct {
	// Pack is for every request, and PackPods for those of Kubernetes.
	Pack, PackPods bool
	Max            share.Request
	// Defaults fill in what a request leaves out.
	Defaults share.Request
	// Quota gives a user's. It may be nil.
	Quota func(user string) config.Quota
	// Standalone is for a node that lives inside one exec, and knows of no other share.
	Standalone bool
}

func (p Policy) packs(ask client.Ask) bool {
	return p.Pack || p.PackPods && InPod(ask)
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
	return c.MIG == nil && g.Cap > 0 && g.Cap <= min(c.Free(), p.Most(c)) && c.Guarantees(g.Compute)
}

// Refuse gives an error that the API sends with that code.
func Refuse(code client.Code, format string, args ...any) error {
	return &client.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error {
	return Refuse(client.CodeInvalid, format, args...)
}
