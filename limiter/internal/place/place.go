// Package place chooses the cards for a request. It only computes.
package place

import (
	"cmp"
	"fmt"
	"slices"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Card is what placement needs to know of a GPU.
type Card struct {
	Index int
	Minor int
	UUID  string
	// Label names the card in a message.
	Label string
	// Problem is why the card takes no shares, if it doesn't.
	Problem string
	// Reserve is set aside for processes with no share, and is not in Usable.
	Reserve share.Bytes
	Usable  share.Bytes
	Booked  share.Bytes
	// Others is what processes with no share hold.
	Others share.Bytes
	// Compute is the GPU time that is already guaranteed.
	Compute share.Percent

	// MIG is set if the card is in MIG mode. It then gives only Partitions.
	MIG        *mig.Layout
	Partitions []mig.Option
	MIGPending bool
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
	return max(c.Usable-c.Booked-max(c.Others-c.Reserve, 0), 0)
}

// Guarantees reports whether the card has that much of its time left to promise.
func (c Card) Guarantees(compute share.Percent) bool {
	const rounding = 1e-6
	return c.Compute+compute <= 100+rounding
}

// Policy is the operator's say in placement.
type Policy struct {
	Pack bool
	Max  share.Request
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

// Part gives what a request comes to on a card.
func Part(c Card, r share.Request) share.GPU {
	return share.GPU{UUID: c.UUID, Cap: r.Memory.Of(c.Usable), Compute: r.Compute}
}

// Place gives the cards for a request and the cap on each, in NVML's order: all
// that it asks for, or an error. The request must name its memory, unless it is
// exact. A partition that has no UUID is yet to be made.
func Place(ask client.Ask, cards []Card, policy Policy) ([]share.GPU, error) {
	if len(ask.Exact) > 0 {
		return exact(ask, cards, policy)
	}
	candidates, count, err := narrow(ask, cards)
	if err != nil {
		return nil, err
	}
	if policy.Max.GPUs != 0 && count > policy.Max.GPUs {
		return nil, invalid("%v asks for %d GPUs, and this node allows %d (max.gpus in its config); ask for fewer",
			ask.Owner, count, policy.Max.GPUs)
	}
	insists := ask.Request.Isolation == share.IsolationMIG
	if obstacle := notForPartition(ask, count); obstacle == "" {
		if g, ok := partition(ask.Request, candidates, policy); ok {
			return []share.GPU{g}, nil
		}
	} else if insists {
		return nil, invalid("%v asks for isolation=mig, but a partition cannot serve %s; leave one of the two out", ask.Owner, obstacle)
	}

	fitting := slices.DeleteFunc(slices.Clone(candidates), func(c Card) bool { return insists || !policy.Fits(c, Part(c, ask.Request)) })
	if len(fitting) < count {
		return nil, refusal(ask, count, candidates, policy)
	}
	slices.SortStableFunc(fitting, func(a, b Card) int {
		if policy.Pack {
			return cmp.Compare(a.Free(), b.Free())
		}
		return cmp.Compare(b.Free(), a.Free())
	})
	chosen := fitting[:count]
	slices.SortFunc(chosen, func(a, b Card) int { return cmp.Compare(a.Index, b.Index) })
	gpus := make([]share.GPU, count)
	for i, c := range chosen {
		gpus[i] = Part(c, ask.Request)
	}
	return gpus, nil
}

// narrow gives the cards that the owner allows, and how many it wants.
func narrow(ask client.Ask, cards []Card) ([]Card, int, error) {
	candidates := slices.Clone(cards)
	for _, list := range [][]string{ask.Request.Devices, ask.Visible} {
		if !devices.Explicit(list) {
			continue
		}
		var named []int
		for _, name := range list {
			card, err := Find(cards, name)
			if err != nil {
				return nil, 0, err
			}
			named = append(named, card.Index)
		}
		candidates = slices.DeleteFunc(candidates, func(c Card) bool { return !slices.Contains(named, c.Index) })
	}
	if len(ask.Minors) > 0 {
		candidates = slices.DeleteFunc(candidates, func(c Card) bool { return !slices.Contains(ask.Minors, c.Minor) })
	}
	if len(candidates) == 0 {
		return nil, 0, invalid("no GPU is both in the devices of %v and among those that its engine or environment names; name them in one place", ask.Owner)
	}
	count := max(ask.Request.GPUs, 1)
	if ask.Request.GPUs == 0 && devices.Explicit(ask.Visible) {
		count = len(candidates)
	}
	if most := min(len(candidates), share.MaxGPUs); count > most {
		return nil, 0, invalid("%v asks for %d GPUs, but has %d to choose from; ask for fewer, or allow more devices", ask.Owner, count, most)
	}
	return candidates, count, nil
}

// Find gives the card that has an index, a UUID, or a unique prefix of one.
func Find(cards []Card, name string) (Card, error) {
	matches := slices.DeleteFunc(slices.Clone(cards), func(c Card) bool {
		return !devices.Matches(name, c.Index, c.UUID)
	})
	switch len(matches) {
	case 0:
		return Card{}, invalid("this node has no GPU %.64q; `nvidia-smi -L` lists its %d", name, len(cards))
	case 1:
		return matches[0], nil
	default:
		return Card{}, invalid("%d GPUs have a UUID that starts with %.64q; write more of it", len(matches), name)
	}
}

func invalid(format string, args ...any) error {
	return &client.Error{Code: client.CodeInvalid, Message: fmt.Sprintf(format, args...)}
}
