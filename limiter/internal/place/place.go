// Package place chooses the cards for a request. It only computes.
package place

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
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
}

// Free is what can still be booked.
func (c Card) Free() share.Bytes {
	if c.Problem != "" {
		return 0
	}
	return max(c.Usable-c.Booked-max(c.Others-c.Reserve, 0), 0)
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

// Place gives the cards for a request and the cap on each, in NVML's order: all
// that it asks for, or an error. The request must name its memory.
func Place(ask client.Ask, cards []Card, policy Policy) ([]share.GPU, error) {
	candidates, count, err := narrow(ask, cards)
	if err != nil {
		return nil, err
	}
	if policy.Max.GPUs != 0 && count > policy.Max.GPUs {
		return nil, invalid("%v asks for %d GPUs, and this node allows %d (max.gpus in its config); ask for fewer",
			ask.Owner, count, policy.Max.GPUs)
	}
	memory := ask.Request.Memory
	fitting := slices.DeleteFunc(slices.Clone(candidates), func(c Card) bool {
		limit := memory.Of(c.Usable)
		return limit == 0 || limit > c.Free() || limit > policy.Most(c)
	})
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
		gpus[i] = share.GPU{UUID: c.UUID, Cap: memory.Of(c.Usable)}
	}
	return gpus, nil
}

// narrow gives the cards that the owner allows, and how many it wants.
func narrow(ask client.Ask, cards []Card) ([]Card, int, error) {
	candidates := slices.Clone(cards)
	for _, list := range [][]string{ask.Request.Devices, ask.Visible} {
		if !explicit(list) {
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
	if ask.Request.GPUs == 0 && explicit(ask.Visible) {
		count = len(candidates)
	}
	if most := min(len(candidates), share.MaxGPUs); count > most {
		return nil, 0, invalid("%v asks for %d GPUs, but has %d to choose from; ask for fewer, or allow more devices", ask.Owner, count, most)
	}
	return candidates, count, nil
}

func explicit(devices []string) bool {
	return len(devices) > 0 && devices[0] != "all"
}

// Find gives the card that has an index, a UUID, or a unique prefix of one.
func Find(cards []Card, name string) (Card, error) {
	matches := slices.DeleteFunc(slices.Clone(cards), func(c Card) bool {
		return name != strconv.Itoa(c.Index) && !strings.HasPrefix(c.UUID, name)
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
