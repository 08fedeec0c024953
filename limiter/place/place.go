// Package place tells what a node's daemon would do with a pod's request, by the daemon's own rules and without asking it.
package place

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The reasons for which a request may be granted later. Their text is the same on every node, so that a scheduler can count them.
var (
	ErrNoRoom = errors.New("no GPU has room")
	ErrQuota  = errors.New("the namespace is at its quota on the node")
)

// Room is a node's cards, and what is booked on them.
type Room struct {
	policy admit.Policy
	cards  []admit.Card
	totals map[string]admit.Total
}

// New gives the room of cards that have no share. Each has its Free to give, and keeps the partitions that it lists.
func New(settings config.Config, cards []client.GPUStatus) *Room {
	r := &Room{policy: admit.PolicyOf(settings), totals: map[string]admit.Total{}}
	for _, g := range cards {
		c := admit.Card{Index: g.Index, UUID: g.UUID, Model: g.Name, Distances: g.Distances, Problem: g.Problem, Usable: g.Usable, Others: g.Usable - g.Free}
		if g.MIG != nil && g.MIG.Enabled {
			c.MIG = layoutOf(g.MIG)
			c.Partitions = c.MIG.Options(noneTaken)
		}
		r.cards = append(r.cards, c)
	}
	return r
}

func noneTaken(share.Partition) bool { return false }

func layoutOf(status *client.MIGStatus) *mig.Layout {
	l := &mig.Layout{Enabled: true}
	for _, p := range status.Profiles {
		l.Profiles = append(l.Profiles, mig.Profile{Profile: p, Count: len(p.Starts)})
	}
	for _, p := range status.Partitions {
		profile := client.Profile{Name: p.Profile, Memory: p.Memory, Size: p.Size}
		if i := slices.IndexFunc(status.Profiles, func(known client.Profile) bool { return known.Name == p.Profile }); i >= 0 {
			profile = status.Profiles[i]
		}
		l.Instances = append(l.Instances, mig.Instance{Profile: mig.Profile{Profile: profile}, Start: p.Start, UUID: p.UUID, Busy: p.Busy})
	}
	return l
}

// Clone gives a room that can be booked without changing this one.
func (r *Room) Clone() *Room {
	return &Room{policy: r.policy, cards: slices.Clone(r.cards), totals: maps.Clone(r.totals)}
}

// Count adds a share to its user's total, and leaves the cards as they are, as for a tenant that is parked.
func (r *Room) Count(user string, gpus []share.GPU) {
	r.totals[user] = r.totals[user].With(gpus)
}

// Book takes room on the cards.
func (r *Room) Book(gpus []share.GPU) {
	for _, g := range gpus {
		c := r.card(g.UUID)
		if c == nil {
			continue
		}
		if c.Book(g); c.MIG == nil {
			continue
		}
		layout := *c.MIG
		if i := slices.IndexFunc(layout.Profiles, func(p mig.Profile) bool { return p.Name == g.Partition.Profile }); i >= 0 {
			layout.Instances = slices.DeleteFunc(slices.Clone(layout.Instances), func(old mig.Instance) bool { return old.Start == g.Partition.Start })
			layout.Instances = append(layout.Instances, mig.Instance{Profile: layout.Profiles[i], Start: g.Partition.Start})
		}
		c.MIG, c.Partitions = &layout, layout.Options(noneTaken)
	}
}

// Close keeps all later requests off a card.
func (r *Room) Close(uuid string) {
	if c := r.card(uuid); c != nil {
		c.Problem = "its room is kept"
	}
}

func (r *Room) card(uuid string) *admit.Card {
	if i := slices.IndexFunc(r.cards, func(c admit.Card) bool { return c.UUID == uuid }); i >= 0 {
		return &r.cards[i]
	}
	return nil
}

// Review fills a pod's request from the node's defaults, and refuses what the node's config never allows.
// The request must name its count of GPUs, and its devices by their whole UUIDs.
func (r *Room) Review(ask client.Ask) (_ client.Ask, err error) {
	if ask.Request, err = admit.Review(ask, r.cards, r.policy); err != nil {
		return ask, err
	}
	return ask, r.policy.CheckSize(ask, r.candidates(ask))
}

func (r *Room) candidates(ask client.Ask) (cards []admit.Card) {
	for i := range r.cards {
		if slices.Contains(ask.Request.Devices, r.cards[i].UUID) {
			cards = append(cards, r.cards[i])
		}
	}
	return cards
}

// Place gives the cards for a request that has passed Review, or else ErrNoRoom or ErrQuota. It books nothing.
func (r *Room) Place(ask client.Ask) ([]share.GPU, error) {
	cards, want := r.candidates(ask), ask.Request
	gpus := admit.Choose(ask, want.GPUs, cards, r.policy)
	counted := gpus
	if gpus == nil && len(cards) > 0 {
		smallest := slices.MinFunc(cards, func(a, b admit.Card) int { return cmp.Compare(a.Usable, b.Usable) })
		counted = slices.Repeat([]share.GPU{admit.Part(smallest, want)}, want.GPUs)
	}
	if r.policy.OverQuota(ask.Namespace, r.totals, r.totals[ask.Namespace].With(counted), r.cards) != nil {
		return nil, ErrQuota
	}
	if gpus != nil {
		return gpus, nil
	}
	size := want.Memory.String()
	if want.Compute != 0 {
		size += fmt.Sprintf(" and %.4g%% of its time", float64(want.Compute))
	}
	if want.GPUs > 1 {
		size += fmt.Sprintf(" on each of %d", want.GPUs)
	}
	return nil, fmt.Errorf("%w for %s", ErrNoRoom, size)
}

// Free gives what is free on the cards of gpus, and on all the cards.
func (r *Room) Free(gpus []share.GPU) (there, all share.Bytes) {
	for i := range r.cards {
		c := &r.cards[i]
		if all += c.Free(); slices.ContainsFunc(gpus, func(g share.GPU) bool { return g.UUID == c.UUID }) {
			there += c.Free()
		}
	}
	return there, all
}
