// Package offer is what nodes and the scheduler tell each other, in two annotations.
//
// The scheduler writes a pod's cards on the pod as it binds it, and counts that pod by them. So a node
// publishes only what the scheduler cannot know, and its annotation stays as it is while such pods come and go.
package offer

import (
	"encoding/json"
	"slices"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The annotations. Neither begins with gpu-shared.io, where each name must be a key of a request.
const (
	NodeAnnotation = "node.gpu-shared.io/offer"
	PodAnnotation  = "scheduler.gpu-shared.io/cards"
)

// Node is the value of NodeAnnotation.
type Node struct {
	// Config has only the settings that bear on what a pod gets.
	Config config.Config
	// Cards are as they would be with no share.
	Cards []client.GPUStatus
	// Shares are all but those that are just as a pod's Assignment says.
	Shares []Share `json:",omitempty"`
	// Kept are the cards on which room gathers for a request in the node's own queue. A pod goes first only above KeptPriority.
	Kept         []string `json:",omitempty"`
	KeptPriority int32    `json:",omitempty"`
}

// Share is one that a node has booked.
type Share struct {
	// Pod is set if it belongs to one. It then counts in place of that pod's Assignment.
	Pod  types.UID `json:",omitempty"`
	User string
	GPUs []share.GPU
	// Parked means that it is off its cards, and Idle that the node would park it for another.
	Parked, Idle bool `json:",omitempty"`
}

// OfNode gives nil for a node that has published nothing.
func OfNode(node *core.Node) (offer *Node, err error) {
	if text := node.Annotations[NodeAnnotation]; text != "" {
		err = json.Unmarshal([]byte(text), &offer)
	}
	return offer, err
}

// Assignment is the value of PodAnnotation. Running pods keep it across upgrades.
type Assignment struct {
	// Containers gives the UUIDs of each container's cards.
	Containers map[string][]string `json:"containers"`
	// Shares is the most that the pod books at once.
	Shares [][]share.GPU `json:"shares"`
}

// OfPod gives nil unless a pod has a valid assignment.
func OfPod(pod *core.Pod) (a *Assignment) {
	if json.Unmarshal([]byte(pod.Annotations[PodAnnotation]), &a) != nil || a == nil ||
		slices.ContainsFunc(slices.Concat(a.Shares...), func(g share.GPU) bool { return g.Cap < 0 || g.Limit < 0 || g.Compute < 0 || g.Partition.Start < 0 }) {
		return nil
	}
	return a
}

// Covers reports whether the assignment accounts for some shares. A pod's author can edit it, so a node never takes that for granted.
func (a *Assignment) Covers(shares []Share) bool {
	if a == nil {
		return false
	}
	left := Sum(slices.Concat(a.Shares...))
	for _, s := range shares {
		for _, g := range s.GPUs {
			has := left[PlaceOf(g)]
			has.Cap, has.Compute = has.Cap-g.Cap, has.Compute-g.Compute
			if left[PlaceOf(g)] = has; has.Cap < 0 || has.Compute < -1e-6 || s.Parked || s.Idle {
				return false
			}
		}
	}
	return true
}

// Place is a card, or a partition of one.
type Place struct {
	uuid, profile string
	start         int
}

// PlaceOf gives where a part of a share is.
func PlaceOf(g share.GPU) Place {
	return Place{g.UUID, g.Partition.Profile, g.Partition.Start}
}

// Sum adds up the memory and the compute in each place.
func Sum(gpus []share.GPU) map[Place]share.GPU {
	sums := map[Place]share.GPU{}
	for _, g := range gpus {
		sum := sums[PlaceOf(g)]
		sums[PlaceOf(g)] = share.GPU{Cap: sum.Cap + g.Cap, Compute: sum.Compute + g.Compute}
	}
	return sums
}

// PriorityOf gives that of a pod's PriorityClass.
func PriorityOf(pod *core.Pod) int32 {
	if pod.Spec.Priority == nil {
		return 0
	}
	return *pod.Spec.Priority
}
