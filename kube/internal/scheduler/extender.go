package scheduler

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kube-scheduler/extender/v1"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
)

const (
	// choiceTime is how long a pod waits to learn where the one before it went. kube-scheduler
	// tells us that only from another goroutine, and both would be sent to the same fullest card.
	choiceTime = 50 * time.Millisecond
	// callTime bounds a call to the API server.
	callTime = 20 * time.Second
	// remindEvery is how long kube-scheduler has to come back by itself for a pod that now fits.
	remindEvery      = 3 * time.Second
	remindAnnotation = "scheduler.gpu-shared.io/retry"
	// reserveFor outlasts the 5 minutes after which kube-scheduler asks again about any pod.
	reserveFor = 6 * time.Minute
)

// Extender gives the routes that kube-scheduler calls. They bind pods for whoever asks, so only it may reach them.
func (s *Scheduler) Extender() http.Handler {
	routes := http.NewServeMux()
	routes.Handle("POST /filter", asJSON(s.filter))
	routes.Handle("POST /prioritize", asJSON(s.prioritize))
	routes.Handle("POST /preempt", asJSON(s.preempt))
	routes.Handle("POST /bind", asJSON(func(ctx context.Context, args api.ExtenderBindingArgs) (result api.ExtenderBindingResult, _ error) {
		if err := s.bind(ctx, args); err != nil {
			result.Error = err.Error()
		}
		return result, nil
	}))
	return routes
}

func asJSON[In, Out any](answer func(context.Context, In) (Out, error)) http.Handler {
	const most = 16 << 20
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var in In
		var out Out
		err := json.NewDecoder(http.MaxBytesReader(w, r.Body, most)).Decode(&in)
		if err == nil {
			out, err = answer(r.Context(), in)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(out) // the caller asks again
	})
}

var errNoNames = errors.New("give the extender `nodeCacheCapable: true` in kube-scheduler's config")

func (s *Scheduler) filter(ctx context.Context, args api.ExtenderArgs) (api.ExtenderFilterResult, error) {
	result := api.ExtenderFilterResult{NodeNames: &[]string{}, FailedNodes: api.FailedNodesMap{}, FailedAndUnresolvableNodes: api.FailedNodesMap{}}
	if args.Pod == nil || args.NodeNames == nil {
		return result, errNoNames
	}
	s.awaitChoice()
	s.mu.Lock()
	d, err := s.ask(args.Pod, *args.NodeNames)
	for _, name := range *args.NodeNames {
		v := &verdict{refusal: err}
		if err == nil {
			v = s.node(name).judge(d)
		}
		switch {
		case v.refusal == nil:
			*result.NodeNames = append(*result.NodeNames, name)
		case v.mayPass():
			result.FailedNodes[name] = v.refusal.Error()
		default:
			result.FailedAndUnresolvableNodes[name] = v.refusal.Error()
		}
	}
	if err == nil {
		if d.refused, d.changes = len(*result.NodeNames) == 0, s.changes; !d.refused {
			s.latest = d
		}
	}
	s.mu.Unlock()
	if s.Evict && len(*result.NodeNames) == 0 && len(result.FailedNodes) > 0 {
		s.makeRoom(ctx, d)
	}
	return result, nil
}

// ask notes a pod as pending. Any room that is kept for it stays so.
func (s *Scheduler) ask(pod *core.Pod, nodes []string) (*demand, error) {
	pod.ManagedFields = nil
	d, err := newDemand(pod, s.resources)
	if err != nil {
		return nil, err
	}
	if earlier := s.pending[pod.UID]; earlier != nil {
		d.reserved = earlier.reserved
	}
	d.nodes, d.asked, s.pending[pod.UID] = nodes, time.Now(), d
	return d, nil
}

func (s *Scheduler) awaitChoice() {
	s.mu.Lock()
	latest := s.latest
	s.latest = nil
	s.mu.Unlock()
	if latest != nil {
		select {
		case <-latest.binding:
		case <-time.After(time.Until(latest.asked.Add(choiceTime))):
		}
	}
}

// prioritize scores by rank, so that the best node wins unless the pod's own preferences say otherwise.
func (s *Scheduler) prioritize(_ context.Context, args api.ExtenderArgs) (scores api.HostPriorityList, _ error) {
	if args.Pod == nil || args.NodeNames == nil {
		return nil, errNoNames
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.pending[args.Pod.UID]
	if d == nil {
		return nil, nil
	}
	var costs [][4]int64
	for _, name := range *args.NodeNames {
		costs = append(costs, s.node(name).judge(d).cost)
	}
	ranks := slices.Compact(slices.SortedFunc(slices.Values(costs), func(a, b [4]int64) int { return slices.Compare(a[:], b[:]) }))
	for i, name := range *args.NodeNames {
		if rank := slices.Index(ranks[:min(len(ranks), 4)], costs[i]); rank >= 0 {
			scores = append(scores, api.HostPriority{Host: name, Score: api.MaxExtenderPriority >> rank})
		}
	}
	return scores, nil
}

// bind writes a pod's node and its cards in one call, so that no crash leaves one without the other.
func (s *Scheduler) bind(ctx context.Context, args api.ExtenderBindingArgs) error {
	d, cards, err := s.choose(args.PodUID, args.Node)
	if err != nil {
		return err
	}
	binding := &core.Binding{
		ObjectMeta: meta.ObjectMeta{Namespace: args.PodNamespace, Name: args.PodName, UID: args.PodUID},
		Target:     core.ObjectReference{Kind: "Node", Name: args.Node},
	}
	if cards != nil {
		text, _ := json.Marshal(cards) // it is plain data
		binding.Annotations = map[string]string{offer.PodAnnotation: string(text)}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTime)
	defer cancel()
	err = s.API.Pods(args.PodNamespace).Bind(ctx, binding, meta.CreateOptions{})
	// After any other error the pod may be bound, so its room stays taken until we see the pod, or choose again.
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) || apierrors.IsForbidden(err) || apierrors.IsInvalid(err) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.unreserve(d)
	}
	return err
}

func (s *Scheduler) choose(uid types.UID, name string) (*demand, *offer.Assignment, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.pending[uid]
	if d == nil {
		return nil, nil, errors.New("gpu-shared's extender has restarted, or the pod has gone; it is tried again")
	}
	select {
	case <-d.binding:
	default:
		close(d.binding)
	}
	v := s.node(name).judge(d)
	if v.refusal != nil {
		return nil, nil, fmt.Errorf("the room on %s has gone since it was chosen (%w); the pod is tried again", name, v.refusal)
	}
	s.reserve(d, name, newTenant(d.pod, v.cards))
	return d, v.cards, nil
}

// remind has kube-scheduler look again at pods that it was told do not fit, and now do. It comes back by itself
// after any event, but it may learn of a pod's end before we do, and knows nothing of what we keep or evict.
func (s *Scheduler) remind(ctx context.Context) {
	for retry.Sleep(ctx, remindEvery) {
		for _, pod := range s.due() {
			// kube-scheduler's role may patch a pod's status, which carries its annotations too.
			patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, remindAnnotation, time.Now().UTC().Format(time.RFC3339))
			call, cancel := context.WithTimeout(ctx, callTime)
			_, err := s.API.Pods(pod.Namespace).Patch(call, pod.Name, types.MergePatchType, patch, meta.PatchOptions{}, "status")
			if cancel(); err != nil && !apierrors.IsNotFound(err) {
				s.Log.WithError(err).Warnf("could not have pod %s/%s tried again, so it may wait 5 minutes more", pod.Namespace, pod.Name)
			}
		}
	}
}

// due gives a few such pods. Once one is bound, kube-scheduler comes back for all the others.
func (s *Scheduler) due() (pods []*core.Pod) {
	const most, blockedPause = 16, 10 * time.Second
	s.mu.Lock()
	defer s.mu.Unlock()
	for uid, d := range s.pending {
		switch age := time.Since(d.asked); {
		case age > reserveFor:
			s.settle(uid)
		case !d.refused || age < remindEvery || len(pods) == most:
		case d.blocked && age > blockedPause || d.changes != s.changes && slices.ContainsFunc(d.nodes, func(name string) bool { return s.node(name).judge(d).refusal == nil }):
			d.refused, pods = false, append(pods, d.pod)
		default:
			d.changes = s.changes
		}
	}
	return pods
}
