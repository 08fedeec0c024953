package scheduler

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
	"gpu-shared.io/gpu-shared/limiter/place"
)

// mostShapes bounds what is remembered of a node.
const mostShapes = 256

// node is one of the cluster's, with the pods that hold its extended resources.
type node struct {
	object *core.Node
	// offer is nil if the node has published none, or if unreadable is set.
	offer      *offer.Node
	unreadable error
	empty      *place.Room
	tenants    map[types.UID]*tenant

	// By a demand's shape: what it asks of the node's config, and whether it fits now.
	asks     map[string]*asks
	verdicts map[string]*verdict
}

// tenant is a pod on a node.
type tenant struct {
	pod   *core.Pod
	units map[string]int
	// cards is nil if another scheduler has bound the pod.
	cards *offer.Assignment
	// bound means that we have seen it on the node. nominated means that it is still pending, while others are evicted for it.
	bound, nominated bool
}

func newTenant(pod *core.Pod, cards *offer.Assignment) *tenant {
	return &tenant{pod: pod, units: limits.Units(pod), cards: cards}
}

// update takes in the node's object, and reports whether its room may have changed.
func (n *node) update(object *core.Node) bool {
	was := n.object
	n.object = object
	if was.Annotations[offer.NodeAnnotation] != object.Annotations[offer.NodeAnnotation] {
		n.asks, n.empty = nil, nil
		if n.offer, n.unreadable = offer.OfNode(object); n.unreadable != nil {
			n.offer, n.unreadable = nil, fmt.Errorf("the node's annotation %s cannot be read; give the scheduler and the nodes the same version", offer.NodeAnnotation)
		} else if n.offer != nil {
			n.empty = place.New(n.offer.Config, n.offer.Cards)
		}
	} else if reflect.DeepEqual(was.Status.Allocatable, object.Status.Allocatable) {
		return false
	}
	n.verdicts = nil
	return true
}

// put is Scheduler.put. It reports whether the node's room may have changed.
func (n *node) put(uid types.UID, t *tenant) bool {
	was := n.tenants[uid]
	if n.tenants[uid] = t; t == nil {
		delete(n.tenants, uid)
	}
	if was == t || was != nil && t != nil && was.nominated == t.nominated && reflect.DeepEqual(was.cards, t.cards) {
		return false
	}
	n.verdicts = nil
	return true
}

// counted gives the tenants that are in a pod's way, oldest first. Room that is kept for a pod is open to higher priorities.
func (n *node) counted(d *demand, gone []*tenant) []*tenant {
	all := slices.DeleteFunc(slices.Collect(maps.Values(n.tenants)), func(t *tenant) bool {
		return t.pod.UID == d.pod.UID || slices.Contains(gone, t) || t.nominated && offer.PriorityOf(t.pod) < offer.PriorityOf(d.pod)
	})
	slices.SortFunc(all, func(a, b *tenant) int {
		return cmp.Or(a.pod.CreationTimestamp.Compare(b.pod.CreationTimestamp.Time), cmp.Compare(a.pod.UID, b.pod.UID))
	})
	return all
}

// room gives what some tenants, and the shares that the node has published, leave. With parking, idle tenants leave theirs too.
func (n *node) room(d *demand, tenants, gone []*tenant, parking bool) *place.Room {
	room, published := n.empty.Clone(), map[types.UID]bool{}
	for _, s := range n.offer.Shares {
		if published[s.Pod] = true; slices.ContainsFunc(gone, func(t *tenant) bool { return t.pod.UID == s.Pod }) {
			continue
		}
		if room.Count(s.User, s.GPUs); !s.Parked && (!s.Idle || !parking) {
			room.Book(s.GPUs)
		}
	}
	var unplaced []*tenant
	for _, t := range tenants {
		switch {
		case published[t.pod.UID]:
		case t.cards == nil:
			unplaced = append(unplaced, t)
		default:
			book(room, t.pod.Namespace, t.cards)
		}
	}
	// These are yet to start, and the node will choose for them as we would.
	for _, t := range unplaced {
		if other, err := newDemand(t.pod, n.offer.Config.Resources()); err == nil {
			if cards, err := n.asksOf(other).place(room); err == nil {
				book(room, t.pod.Namespace, cards)
			}
		}
	}
	if offer.PriorityOf(d.pod) <= n.offer.KeptPriority {
		for _, uuid := range n.offer.Kept {
			room.Close(uuid)
		}
	}
	return room
}

func book(room *place.Room, user string, cards *offer.Assignment) {
	for _, gpus := range cards.Shares {
		room.Count(user, gpus)
		room.Book(gpus)
	}
}

// remembered gives what was worked out for a shape before, or else works it out.
func remembered[T any](all *map[string]*T, shape string, work func() *T) *T {
	if (*all)[shape] == nil {
		result := work()
		if *all == nil || len(*all) >= mostShapes {
			*all = map[string]*T{}
		}
		(*all)[shape] = result
	}
	return (*all)[shape]
}
