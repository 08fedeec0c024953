// Package mig plans the partitions of a card in MIG mode.
package mig

import (
	"cmp"
	"math"
	"slices"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Layout is a card's partitioning at one moment. It never changes.
type Layout struct {
	Enabled bool
	// Pending means that Enabled changes at the card's next reset.
	Pending bool
	// Profiles are those that we make, smallest first.
	Profiles  []Profile
	Instances []Instance
}

// Profile is a shape of partition, from NVML's own tables.
type Profile struct {
	client.Profile
	// Count is how many of it a card can have.
	Count int
	// Enum is NVML's number for it.
	Enum int
}

// Instance is a GPU instance that exists.
type Instance struct {
	Profile Profile
	Start   int
	// UUID is set if it has one compute instance that spans it. Otherwise no share can use it.
	UUID string
	Busy bool
	// GI and CI are the ids of the two instances.
	GI, CI int
}

// Partition gives the instance as a share names it.
func (i Instance) Partition() share.Partition {
	return share.Partition{Profile: i.Profile.Name, Start: i.Start, UUID: i.UUID}
}

// Find gives the instance of that profile at that place.
func (l *Layout) Find(p share.Partition) (Instance, bool) {
	for _, instance := range l.Instances {
		if instance.Profile.Name == p.Profile && instance.Start == p.Start {
			return instance, true
		}
	}
	return Instance{}, false
}

// Whole gives the profile that takes all of the card.
func (l *Layout) Whole() Profile {
	if len(l.Profiles) == 0 {
		return Profile{}
	}
	return l.Profiles[len(l.Profiles)-1]
}

// Option is a partition that a request could have.
type Option struct {
	Profile Profile
	Start   int
	// UUID is set for one that exists, and was made by someone else.
	UUID string
	// cost is the room that making it takes from later requests.
	cost int
}

// Partition gives the option as a share names it.
func (o Option) Partition() share.Partition {
	return share.Partition{Profile: o.Profile.Name, Start: o.Start, UUID: o.UUID}
}

// Options gives every partition that can be had: the free ones and the ones that
// can be made, unless taken is true of them.
func (l *Layout) Options(taken func(share.Partition) bool) []Option {
	var options []Option
	var used uint64
	count := map[string]int{}
	for _, i := range l.Instances {
		used |= span(i.Start, i.Profile.Size)
		count[i.Profile.Name]++
		if i.UUID != "" && !i.Busy && !taken(i.Partition()) {
			options = append(options, Option{Profile: i.Profile, Start: i.Start, UUID: i.UUID})
		}
	}
	for _, p := range l.Profiles {
		for _, start := range p.Starts {
			wanted := span(start, p.Size)
			if used&wanted == 0 && count[p.Name] < p.Count && !taken(share.Partition{Profile: p.Name, Start: start}) {
				options = append(options, Option{Profile: p, Start: start, cost: l.room(used) - l.room(used|wanted)})
			}
		}
	}
	return options
}

// span gives a set of memory slices, a bit to each.
func span(start, size int) uint64 {
	return (1<<size - 1) << start
}

// room scores what a card has left: each place that is open to a profile, by
// the profile's size, since a large hole is the harder to come by.
func (l *Layout) room(used uint64) (score int) {
	for _, p := range l.Profiles {
		for _, start := range p.Starts {
			if used&span(start, p.Size) == 0 {
				score += p.Size
			}
		}
	}
	return score
}

// Covers reports whether a profile gives what is asked. A percentage is of the
// card's eighths: half of its memory is more than a half-card partition can use.
func (l *Layout) Covers(p Profile, memory share.Memory, compute share.Percent) bool {
	eighths := math.Round(8 * float64(p.Memory) / float64(l.Whole().Memory))
	return p.Memory >= memory.Bytes && p.Compute >= compute && 100*eighths >= 8*float64(memory.Percent)
}

// Compare puts first the option that is the smaller, and of two alike the one
// that leaves the more room.
func Compare(a, b Option) int {
	return cmp.Or(BySize(a.Profile, b.Profile), cmp.Compare(a.cost, b.cost), cmp.Compare(b.Start, a.Start))
}

// BySize puts the smaller profile first.
func BySize(a, b Profile) int {
	return cmp.Or(cmp.Compare(a.Memory, b.Memory), cmp.Compare(a.Compute, b.Compute))
}

// Largest gives the option with the most memory.
func Largest(options []Option) (Option, bool) {
	if len(options) == 0 {
		return Option{}, false
	}
	return slices.MaxFunc(options, func(a, b Option) int { return BySize(a.Profile, b.Profile) }), true
}
