package allocator

import (
	"slices"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// runtimeClass is ours. Under it the shim sees a pod's containers.
const runtimeClass = "gpu-shared"

// deviceAllocation is a set of units, and the one share that it becomes. Several
// containers have the same units only if they run in turn, as init containers do.
type deviceAllocation struct {
	// Limit is that of the last container to use it.
	limits.Limit
	owner share.Owner
	units []string
	// devices are the CDI devices of its containers.
	devices []string
}

func (alloc deviceAllocation) is(resource string, units []string) bool {
	return alloc.Resource == resource && slices.Equal(alloc.units, units)
}

// overlaps reports whether kubelet passed units from one allocation on to the other.
func (alloc deviceAllocation) overlaps(other deviceAllocation) bool {
	return alloc.Resource == other.Resource && slices.ContainsFunc(alloc.units, func(unit string) bool {
		_, found := slices.BinarySearch(other.units, unit)
		return found
	})
}

// plan is what a pod is to get.
type plan struct {
	allocations []deviceAllocation
	annotations share.Request
	// notes say what the pod asked for and does not get.
	notes []string
}

// planFor matches a pod with what kubelet allocated to it, as uid. With nri, we see its containers under any runtime class.
func planFor(pod *core.Pod, uid string, entries []entry, nri bool) (p plan, err error) {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e entry) bool { return e.podUID != uid || e.device == "" })
	resources := map[string]config.Offer{}
	for _, e := range entries {
		resources[e.resource] = ""
	}
	asked, err := limits.Of(pod, resources)
	if err != nil {
		return p, err
	}
	name := pod.Namespace + "/" + pod.Name
	for _, l := range asked.Limits {
		j := slices.IndexFunc(entries, func(e entry) bool { return e.container == l.Container })
		if j < 0 {
			continue
		}
		next := deviceAllocation{l, share.Owner{Kind: share.KindAllotment, ID: uid + "/" + l.Container, Name: name + "/" + l.Container}, entries[j].units, []string{entries[j].device}}
		if i := slices.IndexFunc(p.allocations, func(alloc deviceAllocation) bool { return alloc.is(l.Resource, next.units) }); i < 0 {
			p.allocations = append(p.allocations, next)
		} else if err := p.allocations[i].Agrees(l); err != nil {
			return p, err
		} else {
			next.devices, next.Variables = append(p.allocations[i].devices, next.devices...), slices.Concat(p.allocations[i].Variables, l.Variables)
			p.allocations[i] = next
		}
	}
	p.annotations = asked.Annotations
	switch underClass := pod.Spec.RuntimeClassName != nil && *pod.Spec.RuntimeClassName == runtimeClass; {
	case len(p.annotations.Containers) == 0 || len(p.allocations) == 0:
	case nri || underClass:
		p.allocations[0].owner = allocation.Joint(uid)
		p.allocations[0].owner.Name = name
	default:
		p.annotations.Containers = nil
		p.notes = append(p.notes, "gpu-shared.io/containers is ignored on a node without our NRI plugin; add `runtimeClassName: "+runtimeClass+"` to the pod's spec")
	}
	return p, nil
}
