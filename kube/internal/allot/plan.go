package allot

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// runtimeClass is the one under which a pod's annotations act.
const runtimeClass = "gpu-shared"

// lot is a set of units, and the one share that it becomes. Several containers
// have the same units only if they run in turn, as init containers do.
type lot struct {
	owner    share.Owner
	resource string
	units    []string
	// devices are the CDI devices of its containers.
	devices []string
	// wish is what the pod's annotations and the containers' variables ask.
	wish share.Request
	// holder is the last container to have it.
	holder string
}

func (l lot) is(resource string, units []string) bool {
	return l.resource == resource && slices.Equal(l.units, units)
}

// overlaps reports whether kubelet passed units from one lot on to the other.
func (l lot) overlaps(other lot) bool {
	return l.resource == other.resource && slices.ContainsFunc(l.units, func(unit string) bool {
		_, found := slices.BinarySearch(other.units, unit)
		return found
	})
}

// plan is what a pod is to get.
type plan struct {
	lots []lot
	// annotations is zero if they do not act.
	annotations share.Request
	// notes say what the pod asked for in vain.
	notes []string
}

func underClass(pod *core.Pod) bool {
	return pod.Spec.RuntimeClassName != nil && *pod.Spec.RuntimeClassName == runtimeClass
}

// planFor matches a pod with what kubelet allotted to it, as uid.
func planFor(pod *core.Pod, uid string, entries []entry) (p plan, err error) {
	asked, err := share.Parse(pod.Annotations, nil)
	switch {
	case underClass(pod) && err != nil:
		return p, err
	case underClass(pod):
		p.annotations = asked
	case err != nil || !asked.IsZero():
		p.notes = append(p.notes, "its gpu-shared.io annotations do nothing without `runtimeClassName: "+runtimeClass+"`")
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
	for i, l := range p.lots {
		p.lots[i].owner = share.Owner{Kind: share.KindAllotment, ID: uid + "/" + l.holder, Name: name + "/" + l.holder}
	}
	if len(p.annotations.Containers) == 0 || len(p.lots) == 0 {
		return p, nil
	}
	p.lots[0].owner = allocation.Joint(uid)
	p.lots[0].owner.Name = name
	return p, p.checkJoint(containers)
}

func (p *plan) add(c core.Container, e entry) error {
	var env []string
	for _, variable := range c.Env {
		if variable.ValueFrom == nil {
			env = append(env, variable.Name+"="+variable.Value)
		} else if strings.HasPrefix(variable.Name, "GPU_SHARED_") {
			p.notes = append(p.notes, fmt.Sprintf("variable %.64q of container %q narrows nothing, as it has a valueFrom; write its value", variable.Name, c.Name))
		}
	}
	variables, err := share.Parse(nil, env)
	if err != nil {
		return fmt.Errorf("container %q: %w", c.Name, err)
	}
	wish := p.annotations.Or(variables)
	wish.Containers = nil

	i := slices.IndexFunc(p.lots, func(l lot) bool { return l.is(e.resource, e.units) })
	if i < 0 {
		p.lots = append(p.lots, lot{resource: e.resource, units: e.units, devices: []string{e.device}, wish: wish, holder: c.Name})
		return nil
	}
	l := &p.lots[i]
	if !reflect.DeepEqual(l.wish, wish) {
		// kubelet does not say which of them it is starting.
		return fmt.Errorf("containers %q and %q take turns at one allotment, but their GPU_SHARED_ variables differ; "+
			"give them the same, or use the pod's annotations", l.holder, c.Name)
	}
	l.devices, l.holder = append(l.devices, e.device), c.Name
	return nil
}

func (p *plan) checkJoint(containers []core.Container) error {
	var names []string
	for _, c := range containers {
		names = append(names, c.Name)
	}
	for _, name := range p.annotations.Containers {
		if !slices.Contains(names, name) {
			return fmt.Errorf("gpu-shared.io/containers names %q, but the pod's are %s", name, strings.Join(names, ", "))
		}
	}
	if len(p.lots) > 1 {
		return fmt.Errorf("gpu-shared.io/containers draws on one allotment, but containers %q and %q each have one; put the limit on one container",
			p.lots[0].holder, p.lots[1].holder)
	}
	return nil
}
