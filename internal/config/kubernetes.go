package config

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/schedulers"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Offer is the one way in which Kubernetes hands out a card.
type Offer string

// The ways to offer a card.
const (
	OfferNone   Offer = "none"
	OfferMemory Offer = "memory-gib"
	OfferSlices Offer = "slices"
	OfferDRA    Offer = "dra"
)

// MemoryResource is the resource by which a pod asks for OfferMemory.
const MemoryResource = "gpu-shared.io/memory-gib"

// DefaultSliceResource is NVIDIA's own.
const DefaultSliceResource = "nvidia.com/gpu"

const maxSlices = 100 // a slice is at least 1% of a card's time

// A counted repeat is slow to compile, and each container's start runs four programs that hold this one.
var resourceName = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^[a-z0-9]([a-z0-9.-]{0,240}[a-z0-9])?/[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$`)
})

// Kubernetes is the settings of gpu-shared-kubelet.
type Kubernetes struct {
	// Offer is for the cards that have none of their own. Empty means OfferNone.
	Offer Offer
	// With OfferSlices, a card is that many of SliceResource. Otherwise neither is set.
	Slices        int
	SliceResource string
	// Priorities are those of pods, by the name of their PriorityClass.
	Priorities map[string]share.Priority
}

type kubernetesFile struct {
	Offer         any            `toml:"offer"`
	Slices        any            `toml:"slices"`
	SliceResource any            `toml:"slice-resource"`
	Priorities    map[string]any `toml:"priority-classes"`
}

// OfferOf gives the way in which a card is offered.
func (c Config) OfferOf(index int, uuid string) Offer {
	for _, name := range slices.Sorted(maps.Keys(c.Cards)) {
		if offer := c.Cards[name].Offer; offer != "" && devices.Matches(name, index, uuid) {
			return offer
		}
	}
	return cmp.Or(c.Kubernetes.Offer, OfferNone)
}

// Offers reports whether the config offers any card in one of these ways.
func (c Config) Offers(ways ...Offer) bool {
	for _, card := range c.Cards {
		if slices.Contains(ways, card.Offer) {
			return true
		}
	}
	return slices.Contains(ways, c.Kubernetes.Offer)
}

// KubeletAllocates reports whether a pod gets a GPU from kubelet, and in no other way.
func (c Config) KubeletAllocates() bool {
	return c.Offers(OfferMemory, OfferSlices, OfferDRA)
}

// Resources gives the names under which the device plugin offers cards.
func (c Config) Resources() map[string]Offer {
	resources := map[string]Offer{}
	if c.Offers(OfferMemory) {
		resources[MemoryResource] = OfferMemory
	}
	if c.Offers(OfferSlices) {
		resources[c.Kubernetes.SliceResource] = OfferSlices
	}
	return resources
}

func (r *reader) kubernetes(f kubernetesFile, cards map[string]Card) (k Kubernetes) {
	k.Offer = r.offer("kubernetes.offer", f.Offer)
	for _, class := range slices.Sorted(maps.Keys(f.Priorities)) {
		if k.Priorities == nil {
			k.Priorities = map[string]share.Priority{}
		}
		name := fmt.Sprintf("kubernetes.priority-classes.%.64q", class)
		k.Priorities[strings.ToLower(class)] = r.as("priority", name, f.Priorities[class]).Priority
	}
	c := Config{Kubernetes: k, Cards: cards}
	switch {
	case c.Offers(OfferSlices):
		k.Slices, k.SliceResource = r.slices(f)
	case len(r.errs) > 0: // a misspelt offer is the likely cause of what follows
	case k.Priorities != nil && !c.KubeletAllocates():
		r.fail("kubernetes.priority-classes has no effect unless a card has an offer, as a runtime is not told a pod's class; " +
			"add one, or use the annotation gpu-shared.io/priority")
	case f.Slices != nil || f.SliceResource != nil:
		r.fail(`kubernetes.slices and slice-resource have no effect unless a card has offer = "slices"; add that, or remove them`)
	}
	return k
}

func (r *reader) slices(f kubernetesFile) (count int, resource string) {
	count, err := strconv.Atoi(asText(f.Slices))
	if err != nil || count < 1 || count > maxSlices {
		r.fail("kubernetes.slices: write how many slices make a card, from 1 to %d, like slices = 4", maxSlices)
	}
	if f.SliceResource == nil {
		return count, DefaultSliceResource
	}
	resource = asText(f.SliceResource)
	reserved := strings.Contains(resource, "kubernetes.io/") || strings.HasPrefix(resource, "requests.") || resource == MemoryResource
	if reserved || !resourceName().MatchString(resource) {
		r.fail("kubernetes.slice-resource: %.64q: write an extended resource name that nothing else uses, like %q", resource, DefaultSliceResource)
	}
	return count, resource
}

func (r *reader) offer(name string, value any) Offer {
	return Offer(r.choice(name, value, string(OfferMemory), string(OfferSlices), string(OfferDRA), string(OfferNone)))
}

func (r *reader) enforced(list any) (names []string) {
	for name := range strings.SplitSeq(strings.ToLower(asText(list)), ",") {
		switch name = strings.TrimSpace(name); {
		case slices.Contains(schedulers.Names(), name):
			names = append(names, name)
		case name != "":
			r.fail("schedulers.enforce: %.64q: write any of %s", name, strings.Join(schedulers.Names(), ", "))
		}
	}
	return names
}
