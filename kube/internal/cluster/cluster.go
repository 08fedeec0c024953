// Package cluster is one node's view of the API server: its own object, its pods, and their events.
package cluster

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"time"

	"github.com/sirupsen/logrus"
	core "k8s.io/api/core/v1"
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

	Recorder
	pods cache.SharedIndexInformer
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
	return &Node{Name: name, PodsChanged: changed, Recorder: Recorder{API: api, Host: name, Log: log}, pods: pods}, nil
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

// LivePods gives those that may still run something.
func (n *Node) LivePods() []*core.Pod {
	return slices.DeleteFunc(n.Pods(), func(pod *core.Pod) bool { return n.LivePod(kubeletUID(pod)) == nil })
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
	return !n.Synced() || slices.ContainsFunc(n.LivePods(), func(pod *core.Pod) bool {
		return pod.Namespace == namespace &&
			(slices.ContainsFunc(pod.Spec.ResourceClaims, func(c core.PodResourceClaim) bool { return is(c.ResourceClaimName) }) ||
				slices.ContainsFunc(pod.Status.ResourceClaimStatuses, func(c core.PodResourceClaimStatus) bool { return is(c.ResourceClaimName) }))
	})
}

// ListPods asks the API server, so it has every pod that kubelet has been told of.
func (n *Node) ListPods(ctx context.Context) ([]core.Pod, error) {
	list, err := n.API.Pods(meta.NamespaceAll).List(ctx, meta.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", n.Name).String()})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

// Get reads the node's own object.
func (n *Node) Get(ctx context.Context) (*core.Node, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return n.API.Nodes().Get(ctx, n.Name, meta.GetOptions{ResourceVersion: "0"}) // from the server's cache
}

// Patch merges a change into the node's own object.
func (n *Node) Patch(ctx context.Context, change any, subresource ...string) error {
	data, err := json.Marshal(change)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err = n.API.Nodes().Patch(ctx, n.Name, types.MergePatchType, data, meta.PatchOptions{FieldManager: component}, subresource...)
	return err
}

// Allocatable reads how much of a resource the scheduler may hand out. Unlike Get's, its answer is never stale.
func (n *Node) Allocatable(ctx context.Context, resource string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	node, err := n.API.Nodes().Get(ctx, n.Name, meta.GetOptions{})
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
