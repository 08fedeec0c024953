package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	admission "k8s.io/api/admission/v1"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
)

// Webhook gives the routes that the API server calls. They change nothing, so anyone may reach them.
func (s *Scheduler) Webhook() http.Handler {
	routes := http.NewServeMux()
	routes.HandleFunc("GET /readyz", func(http.ResponseWriter, *http.Request) {})
	routes.Handle("POST /admit", asJSON(func(_ context.Context, review admission.AdmissionReview) (admission.AdmissionReview, error) {
		if review.Request == nil {
			return review, errors.New("the review has no request")
		}
		answer, err := s.admit(review.Request)
		if answer.UID, answer.Allowed = review.Request.UID, err == nil; err != nil {
			answer.Result = &meta.Status{Code: http.StatusUnprocessableEntity, Message: err.Error()}
		}
		return admission.AdmissionReview{TypeMeta: review.TypeMeta, Response: &answer}, nil
	}))
	return routes
}

// admit checks a new pod, or the template in a workload, and sends a pod that has one of our limits to our scheduler.
func (s *Scheduler) admit(request *admission.AdmissionRequest) (answer admission.AdmissionResponse, _ error) {
	pod, err := podIn(request.Kind.Kind, request.Object.Raw)
	if err != nil {
		return answer, err
	}
	pod.Namespace = request.Namespace
	if name := pod.Spec.SchedulerName; name != "" && name != core.DefaultSchedulerName && name != s.Name {
		return answer, nil
	}
	var ours bool
	if ours, answer.Warnings, err = s.review(pod); err != nil || !ours || request.Kind.Kind != "Pod" || pod.Spec.NodeName != "" {
		return answer, err
	}
	answer.PatchType = new(admission.PatchTypeJSONPatch)
	answer.Patch, err = json.Marshal([]map[string]string{{"op": "add", "path": "/spec/schedulerName", "value": s.Name}})
	return answer, err
}

func podIn(kind string, object []byte) (*core.Pod, error) {
	if pod := new(core.Pod); kind == "Pod" {
		return pod, json.Unmarshal(object, pod)
	}
	var workload struct {
		Spec struct {
			Template    core.Pod
			JobTemplate struct{ Spec struct{ Template *core.Pod } }
		}
	}
	err := json.Unmarshal(object, &workload)
	return cmp.Or(workload.Spec.JobTemplate.Spec.Template, &workload.Spec.Template), err
}

// review refuses a pod that the config of every node which it selects would refuse. One that is only too large
// gets a warning, since a larger node may yet join.
func (s *Scheduler) review(pod *core.Pod) (ours bool, warnings []string, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d, err := newDemand(pod, s.resources)
	if err != nil {
		return false, nil, err
	}
	var refusal, tooLarge error
	selector := labels.SelectorFromValidatedSet(pod.Spec.NodeSelector)
	for _, name := range slices.Sorted(maps.Keys(s.nodes)) {
		n := s.nodes[name]
		if n.offer == nil || !selector.Matches(labels.Set(n.object.Labels)) {
			continue
		}
		if len(d.Limits) == 0 {
			if refusal = withoutLimit(d, n.offer); refusal == nil {
				break
			}
			continue
		}
		switch a := n.asksOf(d); {
		case len(a.asks) == 0:
		case a.refusal != nil:
			refusal = a.refusal
		case a.tooLarge != nil:
			tooLarge = a.tooLarge
		default:
			return true, a.notes, nil
		}
	}
	if tooLarge != nil {
		return true, []string{fmt.Sprintf("the pod stays Pending until a node joins that can hold it. On one that is there, %v", tooLarge)}, nil
	}
	return len(d.Limits) > 0, nil, refusal
}

// withoutLimit refuses annotations that give a size, on a node where only kubelet gives GPUs.
func withoutLimit(d *demand, n *offer.Node) error {
	if !n.Config.KubeletAllocates() || !allocation.AsksForGPU(d.Annotations) || len(d.pod.Spec.ResourceClaims) > 0 {
		return nil
	}
	return allocation.Missing(n.Config, d.Annotations)
}
