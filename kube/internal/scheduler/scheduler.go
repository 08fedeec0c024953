// Package scheduler binds a pod only where a card has room for it. It is an extender of an unchanged
// kube-scheduler (extender.go), and the webhook that sends pods to that scheduler (webhook.go).
//
// It stores nothing. What it knows is in the nodes' and the pods' annotations, so it may be killed at any moment.
package scheduler

import (
	"context"
	"maps"
	"sync"

	"github.com/sirupsen/logrus"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
)

// Options are the scheduler's settings.
type Options struct {
	// Name is the kube-scheduler's, as in a pod's schedulerName.
	Name string
	// Evict lets a pod that finds no room have pods of lower priority evicted.
	Evict bool
	API   typed.CoreV1Interface
	Log   logrus.FieldLogger
}

// Scheduler knows the cluster's cards, and the pods that hold them.
type Scheduler struct {
	Options

	mu    sync.Mutex // guards the rest, and is never held over a call to the API server
	nodes map[string]*node
	// resources are those that any node has offered through us.
	resources map[string]config.Offer
	// pending are the pods that kube-scheduler has asked about, and that are not bound yet. latest is the last that fitted somewhere.
	pending map[types.UID]*demand
	latest  *demand
	// changes counts those to any node's room.
	changes int
}

var unfinished = fields.ParseSelectorOrDie("status.phase!=Succeeded,status.phase!=Failed")

// Start returns once it has seen all the nodes and pods, and follows them until ctx ends.
func Start(ctx context.Context, o Options) (*Scheduler, error) {
	s := newScheduler(o)
	var synced []cache.InformerSynced
	for _, watched := range []cache.InformerOptions{
		{ListerWatcher: cache.NewListWatchFromClient(o.API.RESTClient(), "nodes", "", fields.Everything()), ObjectType: &core.Node{}},
		{ListerWatcher: cache.NewListWatchFromClient(o.API.RESTClient(), "pods", "", unfinished), ObjectType: &core.Pod{}},
	} {
		watched.Transform, watched.Handler = trim, cache.ResourceEventHandlerFuncs{
			AddFunc: s.seen, UpdateFunc: s.changed, DeleteFunc: s.gone,
		}
		_, informer := cache.NewInformerWithOptions(watched)
		go informer.RunWithContext(ctx)
		synced = append(synced, informer.HasSynced)
	}
	if !cache.WaitForCacheSync(ctx.Done(), synced...) {
		return nil, ctx.Err()
	}
	go s.remind(ctx)
	return s, nil
}

func newScheduler(o Options) *Scheduler {
	return &Scheduler{
		Options: o, nodes: map[string]*node{}, pending: map[types.UID]*demand{},
		resources: map[string]config.Offer{config.MemoryResource: config.OfferMemory},
	}
}

// trim keeps a large cluster's objects small.
func trim(object any) (any, error) {
	switch o := object.(type) {
	case *core.Node:
		o.ManagedFields, o.Status = nil, core.NodeStatus{Allocatable: o.Status.Allocatable}
	case *core.Pod:
		if o.ManagedFields, o.Status = nil, (core.PodStatus{}); len(limits.Units(o)) == 0 {
			*o = core.Pod{ObjectMeta: meta.ObjectMeta{Namespace: o.Namespace, Name: o.Name, UID: o.UID, ResourceVersion: o.ResourceVersion}}
		}
	}
	return object, nil
}

func (s *Scheduler) node(name string) *node {
	if s.nodes[name] == nil {
		s.nodes[name] = &node{object: new(core.Node), tenants: map[types.UID]*tenant{}}
	}
	return s.nodes[name]
}

func (s *Scheduler) seen(object any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch o := object.(type) {
	case *core.Node:
		n := s.node(o.Name)
		if n.update(o) {
			s.changes++
		}
		if n.offer != nil {
			maps.Copy(s.resources, n.offer.Config.Resources())
		}
	case *core.Pod:
		if o.Spec.NodeName != "" {
			t := newTenant(o, offer.OfPod(o))
			t.bound = true
			s.put(o.Spec.NodeName, o.UID, t)
			s.settle(o.UID)
		}
	}
}

func (s *Scheduler) changed(old, object any) {
	// After a break in the watch, a pod that was made again under its name looks like a change.
	if was, ok := old.(*core.Pod); ok && was.UID != object.(*core.Pod).UID {
		s.gone(old)
	}
	s.seen(object)
}

func (s *Scheduler) gone(object any) {
	if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = missed.Obj
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	name := ""
	switch o := object.(type) {
	case *core.Node:
		name = o.Name
		s.node(name).update(new(core.Node))
	case *core.Pod:
		name = o.Spec.NodeName
		s.settle(o.UID)
		s.put(name, o.UID, nil)
	}
	if n := s.node(name); n.object.Name == "" && len(n.tenants) == 0 {
		delete(s.nodes, name)
	}
}

// put gives a pod its place on a node, or with nil takes that away.
func (s *Scheduler) put(name string, uid types.UID, t *tenant) {
	if s.node(name).put(uid, t) {
		s.changes++
	}
}

// settle forgets that a pod was pending, and the room that was kept for it.
func (s *Scheduler) settle(uid types.UID) {
	if d := s.pending[uid]; d != nil {
		s.unreserve(d)
		delete(s.pending, uid)
	}
}

// reserve keeps room on a node for a pod that is not yet bound there.
func (s *Scheduler) reserve(d *demand, name string, t *tenant) {
	s.unreserve(d)
	if s.node(name).tenants[d.pod.UID] == nil {
		d.reserved = name
		s.put(name, d.pod.UID, t)
	}
}

func (s *Scheduler) unreserve(d *demand) {
	if n := s.nodes[d.reserved]; n != nil && n.tenants[d.pod.UID] != nil && !n.tenants[d.pod.UID].bound {
		s.put(d.reserved, d.pod.UID, nil)
	}
	d.reserved = ""
}
