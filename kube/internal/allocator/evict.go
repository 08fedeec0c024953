package allocator

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// holder is a pod, with its parts of cards. pod is nil for what is being freed already.
type holder struct {
	pod  *core.Pod
	gpus []share.GPU
}

func priorityOf(pod *core.Pod) int32 {
	return *cmp.Or(pod.Spec.Priority, new(int32))
}

// withinReach leaves in a status only the cards and shares whose room, if it were freed, would go to that waiter.
func withinReach(owner share.Owner, status client.Status) ([]client.GPUStatus, []client.ShareStatus) {
	cards, shares := slices.Clone(status.GPUs), slices.Clone(status.Shares)
	for _, w := range status.Queue {
		mine := w.Owner.Kind == owner.Kind && w.Owner.ID == owner.ID
		switch {
		case mine && (w.Reason == client.WaitRoom || w.Reason == client.WaitService):
			return cards, shares
		case mine:
			return nil, nil
		case w.Reason == client.WaitQuota: // it goes first as soon as a share of its user ends
			shares = slices.DeleteFunc(shares, func(s client.ShareStatus) bool { return s.User == w.User })
		case w.Reason != client.WaitCard && w.Reason != client.WaitCaller:
			cards = slices.DeleteFunc(cards, func(c client.GPUStatus) bool {
				return devices.Allow(w.Request.Devices, c.Index, c.UUID) && w.Request.Memory.Of(c.Usable) <= c.Usable
			})
		}
	}
	return nil, nil
}

// holders gives what could be freed for a pod.
func (a *Allocator) holders(me *core.Pod, shares []client.ShareStatus) (all []holder) {
	for _, s := range shares {
		switch pod := a.podOf(s.Owner); {
		case s.State == client.StateDraining || s.State == client.StateParking:
			all = append(all, holder{nil, s.GPUs})
		case s.Owner.Kind != share.KindAllotment || s.State == client.StateParked:
		case leaving(pod):
			all = append(all, holder{nil, s.GPUs})
		case priorityOf(pod) < priorityOf(me) && pod.Annotations[core.MirrorPodAnnotationKey] == "":
			if i := slices.IndexFunc(all, func(h holder) bool { return h.pod == pod }); i >= 0 {
				all[i].gpus = slices.Concat(all[i].gpus, s.GPUs)
			} else {
				all = append(all, holder{pod, s.GPUs})
			}
		}
	}
	return all
}

// victims gives the pods to evict so that a request fits, or none if it cannot.
// It takes the cards where that costs the lowest priority and then the fewest pods, and of equal pods the youngest.
func victims(r share.Request, cards []client.GPUStatus, holders []holder) (pods []*core.Pod) {
	var options [][]*core.Pod // for each card, the highest priority first
	for _, card := range cards {
		fits := func(gone []*core.Pod) bool {
			free, compute := card.Free, card.Compute+r.Compute
			for _, h := range holders {
				for _, g := range h.gpus {
					if g.UUID == card.UUID && (h.pod == nil || slices.Contains(gone, h.pod)) {
						free, compute = free+g.Cap, compute-g.Compute
					}
				}
			}
			return free >= r.Memory.Of(card.Usable) && compute < 100.001
		}
		var gone []*core.Pod
		for _, h := range holders {
			if h.pod != nil {
				gone = append(gone, h.pod)
			}
		}
		if !slices.Contains(r.Devices, card.UUID) || card.Problem != "" || card.MIG != nil && card.MIG.Enabled || !fits(gone) {
			continue
		}
		slices.SortStableFunc(gone, func(a, b *core.Pod) int {
			return cmp.Or(cmp.Compare(priorityOf(b), priorityOf(a)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
		})
		for _, pod := range slices.Clone(gone) {
			if rest := slices.DeleteFunc(slices.Clone(gone), func(p *core.Pod) bool { return p == pod }); fits(rest) {
				gone = rest
			}
		}
		options = append(options, gone)
	}
	if len(options) < r.GPUs {
		return nil
	}
	slices.SortStableFunc(options, func(a, b []*core.Pod) int {
		if len(a) > 0 && len(b) > 0 && priorityOf(a[0]) != priorityOf(b[0]) {
			return cmp.Compare(priorityOf(a[0]), priorityOf(b[0]))
		}
		return cmp.Compare(len(a), len(b))
	})
	for _, pod := range slices.Concat(options[:r.GPUs]...) {
		if !slices.Contains(pods, pod) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// evictFor makes way for a pod that is in the daemon's queue, as far as disruption budgets allow.
func (a *Allocator) evictFor(ctx context.Context, me *core.Pod, ask client.Ask) {
	if policy := me.Spec.PreemptionPolicy; policy != nil && *policy == core.PreemptNever {
		return
	}
	status, err := a.Daemon.Status(ctx)
	if err != nil {
		return // the next Grant reports it
	}
	cards, shares := withinReach(ask.Owner, status)
	for holders := a.holders(me, shares); ; {
		pods := victims(ask.Request, cards, holders)
		// A dry run first, so that no pod is evicted in vain because the next one may not be.
		if i := slices.IndexFunc(pods, func(pod *core.Pod) bool { return !a.evict(ctx, pod, me, true) }); i >= 0 {
			holders = slices.DeleteFunc(holders, func(h holder) bool { return h.pod == pods[i] })
			continue
		}
		for _, pod := range pods {
			if !a.evict(ctx, pod, me, false) {
				break
			}
		}
		return
	}
}

func (a *Allocator) evict(ctx context.Context, victim, pod *core.Pod, dryRun bool) bool {
	err := a.Node.Evict(ctx, victim, dryRun)
	// Neither event names the other pod, which may be in another namespace. Both are logged.
	if err != nil {
		_ = a.Node.WarnPod(ctx, pod, cluster.Warning{Reason: "GPUEvictionRefused", Message: fmt.Sprintf("a pod of lower priority could not be evicted for it: %v", err)})
	} else if !dryRun {
		a.Log.Infof("evicted pod %s/%s for pod %s/%s", victim.Namespace, victim.Name, pod.Namespace, pod.Name)
		_ = a.Node.WarnPod(ctx, victim, cluster.Warning{Reason: "GPUPreempted", Message: fmt.Sprintf("evicted to make room on its GPU for a pod of priority %d", priorityOf(pod))})
	}
	return err == nil
}
