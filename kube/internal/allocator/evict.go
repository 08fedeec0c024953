package allocator

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// holder is a pod, with its parts of cards. pod is nil for what is being freed already.
type holder struct {
	pod  *core.Pod
	gpus []share.GPU
}

// holders gives what could be freed for a pod.
func (a *Allocator) holders(me *core.Pod, shares []client.ShareStatus) (all []holder) {
	for _, s := range shares {
		uid, _, _ := strings.Cut(s.Owner.ID, "/")
		pod := a.Node.LivePod(uid)
		switch {
		case s.Owner.Kind != share.KindAllotment || s.State == client.StateParked:
		case pod == nil || pod.DeletionTimestamp != nil || s.State == client.StateDraining:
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

// victims gives the pods to evict so that a request fits, and the cards that it then gets; or no cards.
// It takes the cards where that costs the lowest priority and then the fewest pods, and of equal pods the youngest.
func victims(r share.Request, cards []client.GPUStatus, holders []holder) (pods []*core.Pod, uuids []string) {
	type option struct {
		uuid string
		pods []*core.Pod // the highest priority first
	}
	var options []option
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
		options = append(options, option{card.UUID, gone})
	}
	if len(options) < r.GPUs {
		return nil, nil
	}
	slices.SortStableFunc(options, func(a, b option) int {
		if len(a.pods) > 0 && len(b.pods) > 0 && priorityOf(a.pods[0]) != priorityOf(b.pods[0]) {
			return cmp.Compare(priorityOf(a.pods[0]), priorityOf(b.pods[0]))
		}
		return cmp.Compare(len(a.pods), len(b.pods))
	})
	for _, o := range options[:r.GPUs] {
		uuids = append(uuids, o.uuid)
		for _, pod := range o.pods {
			if !slices.Contains(pods, pod) {
				pods = append(pods, pod)
			}
		}
	}
	return pods, uuids
}

// evictFor makes way for a pod, as far as disruption budgets allow, and gives the cards that it is to have.
func (a *Allocator) evictFor(ctx context.Context, w waiter, cards []client.GPUStatus, shares []client.ShareStatus) []string {
	if policy := w.pod.Spec.PreemptionPolicy; policy != nil && *policy == core.PreemptNever {
		return nil
	}
	for holders := a.holders(w.pod, shares); ; {
		pods, uuids := victims(w.Request, cards, holders)
		// A dry run first, so that no pod is evicted in vain because the next one may not be.
		if i := slices.IndexFunc(pods, func(pod *core.Pod) bool { return !a.evict(ctx, pod, w.pod, true) }); i >= 0 {
			holders = slices.DeleteFunc(holders, func(h holder) bool { return h.pod == pods[i] })
			continue
		}
		if slices.ContainsFunc(pods, func(pod *core.Pod) bool { return !a.evict(ctx, pod, w.pod, false) }) {
			return nil
		}
		return uuids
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
