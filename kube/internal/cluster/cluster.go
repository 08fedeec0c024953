// Package cluster is one node's view of the API server: its own object, its pods, and their events.
package cluster

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/sirupsen/logrus"
	core "k8s.io/api/core/v1"
	policy "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"gpu-shared.io/gpu-shared/internal/retry"
)

const (
	component = "gpu-shared"
	byUID     = "uid"
	// timeout keeps an API server that is away from holding kubelet up.
	timeout = 3 * time.Second
)

// Node is the node that this program runs on.
type Node struct {
	Name string
	// PodsChanged gets a value after any change to the node's pods. It has one reader.
	PodsChanged <-chan struct{}

	api  typed.CoreV1Interface
	pods cache.SharedIndexInformer
	log  logrus.FieldLogger
}

// Watch follows the node's pods until ctx ends. It does not wait for the first list.
func Watch(ctx context.Context, api typed.CoreV1Interface, name string, log logrus.FieldLogger) (*Node, error) {
	source := cache.NewListWatchFromClient(api.RESTClient(), "pods", meta.NamespaceAll, fields.OneTermEqualSelector("spec.nodeName", name))
	pods := cache.NewSharedIndexInformer(source, &core.Pod{}, 0, cache.Indexers{
		byUID: func(pod any) ([]string, error) { return []string{kubeletUID(pod.(*core.Pod))}, nil },
	})
	changed := make(chan struct{}, 1)
	signal := func(any) {
		retry.Wake(changed)
	}
	if _, err := pods.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: signal, UpdateFunc: func(_, pod any) { signal(pod) }, DeleteFunc: signal,
	}); err != nil {
		return nil, err
	}
	go pods.RunWithContext(ctx)
	return &Node{Name: name, PodsChanged: changed, api: api, pods: pods, log: log}, nil
}

// kubeletUID differs from the object's own for a static pod. Only a node may make such a mirror.
func kubeletUID(pod *core.Pod) string {
	if uid := pod.Annotations[core.MirrorPodAnnotationKey]; uid != "" && pod.Annotations["kubernetes.io/config.hash"] == uid {
		return uid
	}
	return string(pod.UID)
}

// Synced reports whether the pods have been listed. Until then, one that is missing may exist.
func (n *Node) Synced() bool {
	return n.pods.HasSynced()
}

// Pods gives the node's pods, which must not be changed.
func (n *Node) Pods() []*core.Pod {
	var pods []*core.Pod
	for _, pod := range n.pods.GetStore().List() {
		pods = append(pods, pod.(*core.Pod))
	}
	return pods
}

// LivePod gives the pod that kubelet knows by a UID, or nil if it will run nothing more.
func (n *Node) LivePod(uid string) *core.Pod {
	found, _ := n.pods.GetIndexer().ByIndex(byUID, uid) // the index exists
	if len(found) != 1 {
		return nil
	}
	if pod := found[0].(*core.Pod); pod.Status.Phase != core.PodSucceeded && pod.Status.Phase != core.PodFailed {
		return pod
	}
	return nil
}

// NamesClaim reports whether a pod that may still run here has a claim. Until Synced, one may.
func (n *Node) NamesClaim(namespace, name string) bool {
	is := func(claim *string) bool { return claim != nil && *claim == name }
	return !n.Synced() || slices.ContainsFunc(n.Pods(), func(pod *core.Pod) bool {
		return pod.Namespace == namespace && n.LivePod(kubeletUID(pod)) != nil &&
			(slices.ContainsFunc(pod.Spec.ResourceClaims, func(c core.PodResourceClaim) bool { return is(c.ResourceClaimName) }) ||
				slices.ContainsFunc(pod.Status.ResourceClaimStatuses, func(c core.PodResourceClaimStatus) bool { return is(c.ResourceClaimName) }))
	})
}

// ListPods asks the API server, so it has every pod that kubelet has been told of.
func (n *Node) ListPods(ctx context.Context) ([]core.Pod, error) {
	list, err := n.api.Pods(meta.NamespaceAll).List(ctx, meta.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", n.Name).String()})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// Evict fails if the pod's disruption budget does not allow that. A pod that has gone already counts as evicted.
func (n *Node) Evict(ctx context.Context, pod *core.Pod, dryRun bool) error {
	eviction := &policy.Eviction{
		TypeMeta:      meta.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"},
		ObjectMeta:    meta.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: meta.NewPreconditionDeleteOptions(string(pod.UID)),
	}
	if dryRun {
		eviction.DeleteOptions.DryRun = []string{meta.DryRunAll}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// The client would wait out a refusal, and try again.
	err := n.api.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("eviction").MaxRetries(0).Body(eviction).Do(ctx).Error()
	if errors.IsNotFound(err) {
		return nil
	}
	return err
}

// Get reads the node's own object.
func (n *Node) Get(ctx context.Context) (*core.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return n.api.Nodes().Get(ctx, n.Name, meta.GetOptions{ResourceVersion: "0"}) // from the server's cache
}

// Patch merges a change into the node's own object.
func (n *Node) Patch(ctx context.Context, change any, subresource ...string) error {
	data, err := json.Marshal(change)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err = n.api.Nodes().Patch(ctx, n.Name, types.MergePatchType, data, meta.PatchOptions{FieldManager: component}, subresource...)
	return err
}

// Allocatable reads how much of a resource the scheduler may hand out. Unlike Get's, its answer is never stale.
func (n *Node) Allocatable(ctx context.Context, resource string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	node, err := n.api.Nodes().Get(ctx, n.Name, meta.GetOptions{})
	if err != nil {
		return 0, err
	}
	count := node.Status.Allocatable[core.ResourceName(resource)]
	return int(count.Value()), nil
}

// SetAllocatable changes that figure until kubelet's next report.
func (n *Node) SetAllocatable(ctx context.Context, resource string, count int) error {
	type object = map[string]any
	return n.Patch(ctx, object{"status": object{"allocatable": object{resource: strconv.Itoa(count)}}}, "status")
}

// Warning is an event that `kubectl describe` shows.
type Warning struct {
	Reason  string
	Message string
	// Time is when it happened, if that was not just now.
	Time time.Time
}

// WarnPod records a warning on a pod. The same one is recorded once, also across restarts.
func (n *Node) WarnPod(ctx context.Context, pod *core.Pod, w Warning) error {
	return n.warn(ctx, pod.Namespace, core.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}, w)
}

// WarnNode is WarnPod for the node.
func (n *Node) WarnNode(ctx context.Context, w Warning) error {
	// kubelet, and so kubectl, take a node's name for its UID.
	return n.warn(ctx, meta.NamespaceDefault, core.ObjectReference{APIVersion: "v1", Kind: "Node", Name: n.Name, UID: types.UID(n.Name)}, w)
}

func (n *Node) warn(ctx context.Context, namespace string, about core.ObjectReference, w Warning) error {
	digest := sha256.Sum256(fmt.Appendf(nil, "%s %s %d %s", about.UID, w.Reason, w.Time.UnixMicro(), w.Message))
	when := meta.NewTime(w.Time)
	if w.Time.IsZero() {
		when = meta.Now()
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := n.api.Events(namespace).Create(ctx, &core.Event{
		ObjectMeta:     meta.ObjectMeta{Name: fmt.Sprintf("%s.%x", component, digest[:12])},
		InvolvedObject: about,
		Type:           core.EventTypeWarning,
		Reason:         w.Reason,
		Message:        w.Message,
		Source:         core.EventSource{Component: component, Host: n.Name},
		FirstTimestamp: when, LastTimestamp: when, Count: 1,
	}, meta.CreateOptions{})
	if errors.IsAlreadyExists(err) {
		return nil
	}
	log := n.log.WithFields(logrus.Fields{"about": about.Kind + " " + about.Name, "reason": w.Reason})
	if err != nil {
		log = log.WithField("unrecorded", err)
	}
	log.Warn(w.Message)
	return err
}
