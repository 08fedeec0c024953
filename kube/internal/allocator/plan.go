package allocator

import (
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// runtimeClass is the one under which a pod's annotations take effect.
const runtimeClass = "gpu-shared"

// deviceAllocation is a set of units, and the one share that it becomes. Several
// containers have the same units only if they run in turn, as init containers do.
type deviceAllocation struct {
	owner    share.Owner
	resource string
	units    []string
	// devices are the CDI devices of its containers.
	devices []string
	// podRequest is what the pod's annotations and the containers' variables ask for.
	podRequest share.Request
	// variables names those that podRequest was read from.
	variables []string
	// container is the last one to use it.
	container string
}

func (alloc deviceAllocation) is(resource string, units []string) bool {
	return alloc.resource == resource && slices.Equal(alloc.units, units)
}

// overlaps reports whether kubelet passed units from one allocation on to the other.
func (alloc deviceAllocation) overlaps(other deviceAllocation) bool {
	return alloc.resource == other.resource && slices.ContainsFunc(alloc.units, func(unit string) bool {
		_, found := slices.BinarySearch(other.units, unit)
		return found
	})
}

// plan is what a pod is to get.
type plan struct {
	allocations []deviceAllocation
	// annotations is zero unless they take effect.
	annotations share.Request
	// notes say what the pod asked for and does not get.
	notes []string
}

func underClass(pod *core.Pod) bool {
	return pod.Spec.RuntimeClassName != nil && *pod.Spec.RuntimeClassName == runtimeClass
}

// planFor matches a pod with what kubelet allocated to it, as uid.
func planFor(pod *core.Pod, uid string, entries []entry, anyClass bool) (p plan, err error) {
	asked, err := share.Parse(pod.Annotations, nil)
	switch heeded := anyClass || underClass(pod); {
	case heeded && err != nil:
		return p, err
	case heeded:
		p.annotations = asked
	case err != nil || !asked.IsZero():
		p.notes = append(p.notes, "the pod's gpu-shared.io annotations are ignored; add `runtimeClassName: "+runtimeClass+"` to its spec")
	}
	containers := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, c := range containers {
		own := slices.DeleteFunc(slices.Clone(entries), func(e entry) bool { return e.podUID != uid || e.container != c.Name || e.device == "" })
		if len(own) > 1 {
			return p, fmt.Errorf("container %q has limits on both %s and %s; keep one", c.Name, own[0].resource, own[1].resource)
		}
		if len(own) == 1 {
			if err := p.add(c, own[0]); err != nil {
				return p, err
			}
		}
	}
	name := pod.Namespace + "/" + pod.Name
	for i, alloc := range p.allocations {
		p.allocations[i].owner = share.Owner{Kind: share.KindAllotment, ID: uid + "/" + alloc.container, Name: name + "/" + alloc.container}
	}
	if len(p.annotations.Containers) == 0 || len(p.allocations) == 0 {
		return p, nil
	}
	p.allocations[0].owner = allocation.Joint(uid)
	p.allocations[0].owner.Name = name
	return p, p.checkJoint(containers)
}

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// knownEnv gives the variables whose values the pod's spec tells, with $(NAME) expanded as kubelet does it.
// To read the others would take the right to read every ConfigMap and Secret. The hook warns of those.
func knownEnv(c core.Container) map[string]string {
	values := map[string]string{}
	for _, variable := range c.Env {
		known := variable.ValueFrom == nil
		value := reference.ReplaceAllStringFunc(variable.Value, func(match string) string {
			if match == "$$" {
				return "$"
			}
			earlier, found := values[match[2:len(match)-1]]
			known = known && found
			return earlier
		})
		if values[variable.Name] = value; !known {
			delete(values, variable.Name)
		}
	}
	return values
}

func (p *plan) add(c core.Container, e entry) error {
	var env, names []string
	for name, value := range knownEnv(c) {
		env = append(env, name+"="+value)
		if strings.HasPrefix(name, "GPU_SHARED_") {
			names = append(names, name)
		}
	}
	variables, err := share.Parse(nil, env)
	if err != nil {
		return fmt.Errorf("container %q: %w", c.Name, err)
	}
	podRequest := p.annotations.Or(variables)
	podRequest.Containers = nil

	i := slices.IndexFunc(p.allocations, func(alloc deviceAllocation) bool { return alloc.is(e.resource, e.units) })
	if i < 0 {
		p.allocations = append(p.allocations, deviceAllocation{resource: e.resource, units: e.units, devices: []string{e.device}, podRequest: podRequest, variables: names, container: c.Name})
		return nil
	}
	alloc := &p.allocations[i]
	if !reflect.DeepEqual(alloc.podRequest, podRequest) {
		// kubelet does not say which of them it is starting.
		return fmt.Errorf("containers %q and %q run one after the other on the same GPU allocation, but their GPU_SHARED_ variables differ; "+
			"give them the same values, or use the pod's annotations", alloc.container, c.Name)
	}
	alloc.devices, alloc.container = append(alloc.devices, e.device), c.Name
	return nil
}

func (p *plan) checkJoint(containers []core.Container) error {
	var names []string
	for _, c := range containers {
		names = append(names, c.Name)
	}
	for _, name := range p.annotations.Containers {
		if !slices.Contains(names, name) {
			return fmt.Errorf("gpu-shared.io/containers names %q, but the pod's containers are %s; correct the annotation", name, strings.Join(names, ", "))
		}
	}
	if len(p.allocations) > 1 {
		return fmt.Errorf("gpu-shared.io/containers shares one GPU limit among containers, but %q and %q each have a limit; put it on only one",
			p.allocations[0].container, p.allocations[1].container)
	}
	return nil
}
