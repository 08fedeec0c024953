package scheduler

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	policy "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kube-scheduler/extender/v1"

	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// eviction is a way to make room for a pod.
type eviction struct {
	node string
	// victims have the highest priority first. There are none if the pods that are leaving already make room.
	victims []*tenant
	cards   *offer.Assignment
}

// compare puts first the eviction that hits the lowest priority, then the fewest pods, and then the youngest.
func (e *eviction) compare(other *eviction) int {
	if len(e.victims) == 0 || len(other.victims) == 0 {
		return cmp.Compare(len(e.victims), len(other.victims))
	}
	a, b := e.victims[0].pod, other.victims[0].pod
	return cmp.Or(cmp.Compare(offer.PriorityOf(a), offer.PriorityOf(b)), cmp.Compare(len(e.victims), len(other.victims)), b.CreationTimestamp.Compare(a.CreationTimestamp.Time))
}

func cheaper(a, b *eviction) *eviction {
	if a == nil || b != nil && b.compare(a) < 0 {
		return b
	}
	return a
}

// evictionFor gives the cheapest after which the pod starts on the node, or nil. It takes gone as gone, and never evicts the spared.
func (n *node) evictionFor(d *demand, gone []*tenant, spared map[types.UID]bool) (best *eviction) {
	var lower []*tenant
	for _, t := range n.counted(d, gone) {
		switch {
		case t.nominated || offer.PriorityOf(t.pod) >= offer.PriorityOf(d.pod):
		case t.pod.DeletionTimestamp != nil:
			gone = append(slices.Clip(gone), t)
		case !spared[t.pod.UID] && t.pod.Annotations[core.MirrorPodAnnotationKey] == "":
			lower = append(lower, t)
		}
	}
	if len(lower)+len(gone) == 0 || n.judgeWithout(d, slices.Concat(gone, lower)).refusal != nil {
		return nil
	}
	slices.SortStableFunc(lower, func(a, b *tenant) int { return cmp.Compare(offer.PriorityOf(b.pod), offer.PriorityOf(a.pod)) })
	choices := [][]*tenant{lower}
	if n.offer != nil {
		for _, card := range n.offer.Cards {
			choices = append(choices, slices.DeleteFunc(slices.Clone(lower), func(t *tenant) bool { return !n.holds(t, card.UUID) }))
		}
	}
	for _, victims := range choices {
		v := n.judgeWithout(d, slices.Concat(gone, victims))
		if v.refusal != nil {
			continue
		}
		for _, t := range slices.Clone(victims) {
			rest := slices.DeleteFunc(slices.Clone(victims), func(other *tenant) bool { return other == t })
			if without := n.judgeWithout(d, slices.Concat(gone, rest)); without.refusal == nil {
				victims, v = rest, without
			}
		}
		best = cheaper(best, &eviction{n.object.Name, victims, v.cards})
	}
	return best
}

func (n *node) holds(t *tenant, uuid string) bool {
	var gpus []share.GPU
	if t.cards != nil {
		gpus = slices.Concat(t.cards.Shares...)
	}
	for _, s := range n.offer.Shares {
		if s.Pod == t.pod.UID {
			gpus = append(gpus, s.GPUs...)
		}
	}
	return slices.ContainsFunc(gpus, func(g share.GPU) bool { return g.UUID == uuid })
}

func mayPreempt(pod *core.Pod) bool {
	return pod.Spec.PreemptionPolicy == nil || *pod.Spec.PreemptionPolicy != core.PreemptNever
}

// nominate keeps the room that the cheapest eviction will free, so that no pod that replaces a victim takes it.
func (s *Scheduler) nominate(d *demand, spared map[types.UID]bool) (best *eviction) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending[d.pod.UID] != d {
		return nil
	}
	d.blocked = len(spared) > 0
	for _, name := range d.nodes {
		if n := s.node(name); n.judge(d).mayPass() {
			best = cheaper(best, n.evictionFor(d, nil, spared))
		}
	}
	if best == nil {
		s.unreserve(d)
		return nil
	}
	t := newTenant(d.pod, best.cards)
	t.nominated = true
	s.reserve(d, best.node, t)
	return best
}

// makeRoom evicts pods of lower priority for one that fits nowhere, as far as disruption budgets allow.
func (s *Scheduler) makeRoom(ctx context.Context, d *demand) {
	const mostTries = 8
	for spared := map[types.UID]bool{}; mayPreempt(d.pod); {
		e := s.nominate(d, spared)
		if e == nil {
			return
		}
		// A dry run first, so that no pod is evicted in vain because the next one may not be.
		i := slices.IndexFunc(e.victims, func(t *tenant) bool { return !s.evict(ctx, t.pod, d.pod, true) })
		if i < 0 {
			i = slices.IndexFunc(e.victims, func(t *tenant) bool { return !s.evict(ctx, t.pod, d.pod, false) })
			s.mu.Lock()
			defer s.mu.Unlock()
			for _, t := range e.victims[:cmp.Or(i+1, len(e.victims)+1)-1] {
				t.pod = t.pod.DeepCopy()
				t.pod.DeletionTimestamp = &t.pod.CreationTimestamp // until we see the real one
			}
			d.blocked = i >= 0
			return
		}
		if spared[e.victims[i].pod.UID] = true; len(spared) == mostTries {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.unreserve(d)
			return
		}
	}
}

func (s *Scheduler) evict(ctx context.Context, victim, pod *core.Pod, dryRun bool) bool {
	events := cluster.Recorder{API: s.API, Log: s.Log}
	err := s.askEviction(ctx, victim, dryRun)
	// Neither event names the other pod, which may be in another namespace. Both are logged.
	if err != nil {
		_ = events.WarnPod(ctx, pod, cluster.Warning{Reason: "GPUEvictionRefused", Message: fmt.Sprintf("a pod of lower priority could not be evicted for it: %v", err)})
	} else if !dryRun {
		s.Log.Infof("evicted pod %s/%s for pod %s/%s", victim.Namespace, victim.Name, pod.Namespace, pod.Name)
		_ = events.WarnPod(ctx, victim, cluster.Warning{Reason: "GPUPreempted", Message: fmt.Sprintf("evicted to make room on its GPU for a pod of priority %d", offer.PriorityOf(pod))})
	}
	return err == nil
}

// askEviction fails if the pod's disruption budget does not allow that. A pod that has gone already counts as evicted.
func (s *Scheduler) askEviction(ctx context.Context, pod *core.Pod, dryRun bool) error {
	eviction := &policy.Eviction{
		TypeMeta:      meta.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"},
		ObjectMeta:    meta.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: meta.NewPreconditionDeleteOptions(string(pod.UID)),
	}
	if dryRun {
		eviction.DeleteOptions.DryRun = []string{meta.DryRunAll}
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second) // kube-scheduler is waiting
	defer cancel()
	// The client would wait out a refusal, and try again.
	err := s.API.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").MaxRetries(0).Body(eviction).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// preempt leaves kube-scheduler's own preemption, which goes by a node's totals, only the nodes where the pod would then start.
func (s *Scheduler) preempt(_ context.Context, args api.ExtenderPreemptionArgs) (api.ExtenderPreemptionResult, error) {
	result := api.ExtenderPreemptionResult{NodeNameToMetaVictims: map[string]*api.MetaVictims{}}
	if args.Pod == nil {
		return result, errNoNames
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	d, err := newDemand(args.Pod, s.resources)
	if err != nil {
		return result, nil // it starts nowhere, and filter says why
	}
	for name, victims := range args.NodeNameToMetaVictims {
		n := s.node(name)
		var gone []*tenant
		for _, victim := range victims.Pods {
			if t := n.tenants[types.UID(victim.UID)]; t != nil {
				gone = append(gone, t)
			}
		}
		if v := n.judgeWithout(d, gone); v.refusal == nil || s.Evict && v.mayPass() && n.evictionFor(d, gone, nil) != nil {
			result.NodeNameToMetaVictims[name] = victims
		}
	}
	return result, nil
}
