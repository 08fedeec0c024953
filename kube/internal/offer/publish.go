package offer

import (
	"cmp"
	"slices"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// grain keeps the memory of processes with no share from changing the annotation at each look.
const grain = 128 * share.MiB

// Describe gives what a node is to publish. pods are those that may still run on it.
func Describe(settings config.Config, status client.Status, pods []*core.Pod) Node {
	n := Node{Config: config.Config{
		Pack: settings.Pack, SpreadPods: settings.SpreadPods, Defaults: settings.Defaults, Max: settings.Max, UserMax: settings.UserMax,
		Quota: settings.Quota, Quotas: settings.Quotas, Cards: settings.Cards, Kubernetes: settings.Kubernetes,
	}}
	for _, card := range status.GPUs {
		n.Cards = append(n.Cards, emptied(card))
	}
	named := func(namespace, name string) *core.Pod {
		if i := slices.IndexFunc(pods, func(pod *core.Pod) bool { return pod.Namespace == namespace && pod.Name == name }); i >= 0 {
			return pods[i]
		}
		return nil
	}
	hostMemory := status.Parking.Limit - status.Parking.Used
	for _, held := range status.Shares {
		s := Share{User: held.User, GPUs: held.GPUs, Parked: held.State == client.StateParked, Idle: mayPark(held, &hostMemory)}
		if pod := named(held.Pod.Namespace, held.Pod.Name); pod != nil {
			s.Pod = pod.UID
		}
		if held.State != client.StateDraining { // a pod's start waits for that
			n.Shares = append(n.Shares, s)
		}
	}
	for _, pod := range pods {
		others := slices.DeleteFunc(slices.Clone(n.Shares), func(s Share) bool { return s.Pod == pod.UID })
		if OfPod(pod).Covers(slices.DeleteFunc(slices.Clone(n.Shares), func(s Share) bool { return s.Pod != pod.UID })) {
			n.Shares = others
		}
	}
	for _, w := range status.Queue {
		i := slices.IndexFunc(pods, func(pod *core.Pod) bool {
			return len(w.Owner.ID) >= len(pod.UID) && w.Owner.ID[:len(pod.UID)] == string(pod.UID)
		})
		if w.Reason != client.WaitRoom || i >= 0 && OfPod(pods[i]) != nil {
			continue
		}
		if n.Kept = keptFor(w.Request, status.GPUs); i >= 0 {
			n.KeptPriority = PriorityOf(pods[i])
		}
		break
	}
	return n
}

// emptied leaves out a card's shares, and all else that changes while it works.
func emptied(card client.GPUStatus) client.GPUStatus {
	lost := max(card.Usable-card.Free-card.Booked, 0)
	empty := client.GPUStatus{
		Index: card.Index, UUID: card.UUID, Name: card.Name, Distances: card.Distances,
		Problem: card.Problem, Usable: card.Usable, Free: card.Usable - (lost+grain-1)/grain*grain,
	}
	if card.MIG != nil && card.MIG.Enabled {
		empty.Free, empty.MIG = card.Usable, &client.MIGStatus{Enabled: true, Profiles: card.MIG.Profiles}
		for _, p := range card.MIG.Partitions {
			if p.Foreign {
				p.Busy, p.Share = p.Busy && p.Share == "", ""
				empty.MIG.Partitions = append(empty.MIG.Partitions, p)
			}
		}
	}
	return empty
}

// mayPark takes what a tenant would need from hostMemory.
func mayPark(s client.ShareStatus, hostMemory *share.Bytes) bool {
	if s.State != client.StateRunning || s.Parking == nil || s.Parking.Obstacle != "" || s.Parking.IdleSeconds < s.ParkAfterSeconds {
		return false
	}
	left := *hostMemory
	for _, use := range s.Use {
		left -= use.Memory
	}
	if left >= 0 {
		*hostMemory = left
	}
	return left >= 0
}

// keptFor gives the cards that are nearest to having room for a request.
func keptFor(r share.Request, cards []client.GPUStatus) (uuids []string) {
	cards = slices.DeleteFunc(slices.Clone(cards), func(c client.GPUStatus) bool {
		return !devices.Choose(r.Devices, c.Index, c.UUID, c.Name) || r.Memory.Of(c.Usable) > c.Usable
	})
	slices.SortStableFunc(cards, func(a, b client.GPUStatus) int { return cmp.Compare(b.Free, a.Free) })
	for _, c := range cards[:min(max(r.GPUs, 1), len(cards))] {
		uuids = append(uuids, c.UUID)
	}
	return uuids
}
