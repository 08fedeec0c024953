package dra

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/sweep"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The capacities of a device.
const (
	memory  resourceapi.QualifiedName = "memory"
	compute resourceapi.QualifiedName = "compute"
)

// outsiderStep is the unit in which memory held outside any share is taken off
// a card's capacity, so that a desktop does not rewrite the slice every second.
const outsiderStep = 256 * share.MiB

type (
	attributes = map[resourceapi.QualifiedName]resourceapi.DeviceAttribute
	capacities = map[resourceapi.QualifiedName]resourceapi.DeviceCapacity
)

// offer is the devices that the scheduler may allocate on a node.
type offer struct {
	cards       []resourceapi.Device
	partitioned []partitionedCard
}

// partitionedCard has a device for every partition that can be made. Those that
// overlap draw on the same counters, one to each of the card's memory slices.
type partitionedCard struct {
	counters   resourceapi.CounterSet
	partitions []resourceapi.Device
}

func offerOf(status client.Status, settings config.Config) offer {
	var o offer
	for _, g := range offeredCards(status, settings) {
		if inMIGMode(g) {
			if card := partitionsOf(g, status.Shares, settings); len(card.partitions) > 0 {
				o.partitioned = append(o.partitioned, card)
			}
		} else if card, ok := cardDevice(g, status.Shares, settings); ok {
			o.cards = append(o.cards, card)
		}
	}
	return o
}

func offeredCards(status client.Status, settings config.Config) []client.GPUStatus {
	return slices.DeleteFunc(slices.Clone(status.GPUs), func(g client.GPUStatus) bool {
		return settings.OfferOf(g.Index, g.UUID) != config.OfferDRA
	})
}

func inMIGMode(g client.GPUStatus) bool {
	return g.MIG != nil && g.MIG.Enabled
}

// mostOf gives the largest cap that the config allows on a card.
func mostOf(g client.GPUStatus, settings config.Config) share.Bytes {
	return min(g.Usable, cmp.Or(settings.Max.Memory.Of(g.Usable), g.Usable)) / share.MiB * share.MiB
}

// cardDevice gives a card as a device that claims share, or false if nothing of it is left for them.
func cardDevice(g client.GPUStatus, shares []client.ShareStatus, settings config.Config) (resourceapi.Device, bool) {
	healthy := g.Healthy && g.Problem == ""
	bytes, time := roomForClaims(g, shares)
	if !healthy {
		bytes = g.Usable
	}
	most := min(bytes, mostOf(g, settings))
	if most < 2*share.MiB { // the API wants room for the least request and one step
		return resourceapi.Device{}, false
	}
	unnamed := min(most, cmp.Or(settings.Defaults.Memory.Of(g.Usable), most)) / share.MiB * share.MiB

	device := resourceapi.Device{
		Name:                     cardName(g),
		AllowMultipleAllocations: new(true),
		Attributes:               attributesOf(g, "gpu", healthy),
		Capacity: capacities{
			memory: {Value: size(bytes), RequestPolicy: &resourceapi.CapacityRequestPolicy{
				Default: new(size(unnamed)),
				ValidRange: &resourceapi.CapacityRequestPolicyRange{
					Min: new(size(share.MiB)), Step: new(size(share.MiB)), Max: new(size(most)),
				},
			}},
			compute: {Value: percent(time), RequestPolicy: &resourceapi.CapacityRequestPolicy{
				Default: new(percent(0)),
				ValidRange: &resourceapi.CapacityRequestPolicyRange{
					Min: new(percent(0)), Max: new(percent(min(time, cmp.Or(settings.Max.Compute, time)))),
				},
			}},
		},
	}
	// Only whole cards have this one, so a claim that wants distinct UUIDs gets no partition.
	device.Attributes["uuid"] = text(g.UUID)
	return device, true
}

// roomForClaims gives what all claims together may hold of a card. The scheduler
// subtracts the claims itself, and knows nothing of the node's other tenants, or
// of a claim that has gone and whose memory the driver has yet to free.
func roomForClaims(g client.GPUStatus, shares []client.ShareStatus) (share.Bytes, share.Percent) {
	var claimed share.Bytes
	time := share.Percent(100)
	for _, s := range shares {
		switch i := s.Index(g.UUID); {
		case i < 0 || s.State == client.StateParked:
		case sweep.Holds(s, share.KindClaim):
			claimed += s.GPUs[i].Cap
		default:
			time -= s.GPUs[i].Compute
		}
	}
	outsiders := max(g.Usable-g.Booked-g.Free, 0)
	outsiders = (outsiders + outsiderStep - 1) / outsiderStep * outsiderStep
	return (claimed + max(g.Usable-g.Booked-outsiders, 0)) / share.MiB * share.MiB, max(time, 0)
}

// partitionsOf lists partitions in the order of our preference, since the scheduler
// takes the first that fits: the smallest, and as far as can be from slice 0,
// where alone the largest can start.
func partitionsOf(g client.GPUStatus, shares []client.ShareStatus, settings config.Config) partitionedCard {
	card := partitionedCard{counters: resourceapi.CounterSet{Name: cardName(g), Counters: map[string]resourceapi.Counter{}}}
	profiles := slices.SortedStableFunc(slices.Values(g.MIG.Profiles), func(a, b client.Profile) int {
		return cmp.Or(cmp.Compare(a.Size, b.Size), cmp.Compare(a.Compute, b.Compute))
	})
	for _, profile := range profiles {
		if profile.Memory > mostOf(g, settings) || settings.Max.Compute != 0 && profile.Compute > settings.Max.Compute {
			continue
		}
		for _, start := range slices.Backward(slices.Sorted(slices.Values(profile.Starts))) {
			if slices.ContainsFunc(g.MIG.Partitions, func(p client.PartitionStatus) bool { return blocks(p, profile, start, shares) }) {
				continue
			}
			taken := map[string]resourceapi.Counter{}
			for i := range profile.Size {
				name, one := fmt.Sprint("slice-", start+i), resourceapi.Counter{Value: resource.MustParse("1")}
				taken[name], card.counters.Counters[name] = one, one
			}
			device := resourceapi.Device{
				Name:             partitionName(g, profile.Name, start),
				Attributes:       attributesOf(g, "mig", g.Healthy && g.Problem == ""),
				Capacity:         capacities{memory: {Value: size(profile.Memory)}, compute: {Value: percent(profile.Compute)}},
				ConsumesCounters: []resourceapi.DeviceCounterConsumption{{CounterSet: card.counters.Name, Counters: taken}},
			}
			device.Attributes["parentUUID"], device.Attributes["profile"] = text(g.UUID), text(profile.Name)
			card.partitions = append(card.partitions, device)
		}
	}
	return card
}

// blocks reports whether a partition that exists rules out one of a profile at
// start, in a way that the scheduler cannot know from its own claims.
func blocks(p client.PartitionStatus, profile client.Profile, start int, shares []client.ShareStatus) bool {
	switch same := p.Profile == profile.Name && p.Start == start; {
	case p.Start >= start+profile.Size || start >= p.Start+p.Size:
		return false
	case p.Foreign && !same: // it may be used, but is never destroyed
		return true
	case p.Share == "":
		return p.Busy
	default:
		return !slices.ContainsFunc(shares, func(s client.ShareStatus) bool { return s.ID == p.Share && sweep.Holds(s, share.KindClaim) })
	}
}

func attributesOf(g client.GPUStatus, kind string, healthy bool) attributes {
	return attributes{
		"type":    text(kind),
		"model":   text(g.Name),
		"index":   {IntValue: new(int64(g.Index))},
		"healthy": {BoolValue: &healthy},
	}
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// cardName comes from the UUID, as an index moves when another card is lost.
// Allocated claims hold the names of devices, so those may never change.
func cardName(g client.GPUStatus) string {
	return strings.ToLower(g.UUID)
}

func partitionName(g client.GPUStatus, profile string, start int) string {
	profile = strings.ReplaceAll(profile, "-", "-no-") // 1g.24gb-me is another profile than 1g.24gb+me
	return fmt.Sprintf("%s-%s-%d", cardName(g), notInName.ReplaceAllString(strings.ToLower(profile), "-"), start)
}

func text(s string) resourceapi.DeviceAttribute {
	return resourceapi.DeviceAttribute{StringValue: new(s[:min(len(s), resourceapi.DeviceAttributeMaxValueLength)])}
}

func size(b share.Bytes) resource.Quantity {
	return *resource.NewQuantity(int64(b), resource.BinarySI)
}

// percent rounds down to a whole one.
func percent(p share.Percent) resource.Quantity {
	return *resource.NewQuantity(int64(p), resource.DecimalSI)
}
