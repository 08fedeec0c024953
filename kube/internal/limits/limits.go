// Package limits reads what a pod asks for, in the same way for the scheduler, the webhook and the node.
package limits

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Limit is one container's limit on one of our resources.
type Limit struct {
	Container, Resource string
	Count               int
	// Request is what the pod's annotations and the container's variables ask for. Variables names those that were read.
	Request   share.Request
	Variables []string
	// Init means that the container has ended before the next one starts.
	Init bool
}

func (l Limit) String() string {
	return fmt.Sprintf("`%s: %d`", l.Resource, l.Count)
}

// Pod is what a pod asks for.
type Pod struct {
	Annotations share.Request
	// Limits are in the order in which their containers start.
	Limits []Limit
}

// Containers gives all of a pod's, in the order in which they start.
func Containers(pod *core.Pod) []core.Container {
	return slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
}

// Of reads a pod's limits on some resources. It refuses what no node could serve.
func Of(pod *core.Pod, resources map[string]config.Offer) (p Pod, err error) {
	if p.Annotations, err = share.Parse(pod.Annotations, nil); err != nil {
		return p, err
	}
	var names []string
	for i, c := range Containers(pod) {
		names = append(names, c.Name)
		for _, resource := range slices.Sorted(maps.Keys(resources)) {
			if count := c.Resources.Limits[core.ResourceName(resource)]; !count.IsZero() {
				l := Limit{Container: c.Name, Resource: resource, Count: int(count.Value()), Init: i < len(pod.Spec.InitContainers) && !isSidecar(c)}
				if err := p.add(l, c); err != nil {
					return p, err
				}
			}
		}
	}
	for _, name := range p.Annotations.Containers {
		if len(p.Limits) > 0 && !slices.Contains(names, name) {
			return p, fmt.Errorf("gpu-shared.io/containers names %q, but the pod's containers are %s; correct the annotation", name, strings.Join(names, ", "))
		}
	}
	return p, nil
}

func isSidecar(c core.Container) bool {
	return c.RestartPolicy != nil && *c.RestartPolicy == core.ContainerRestartPolicyAlways
}

func (p *Pod) add(l Limit, c core.Container) error {
	var env []string
	known := knownEnv(c)
	for _, name := range slices.Sorted(maps.Keys(known)) {
		if env = append(env, name+"="+known[name]); strings.HasPrefix(name, "GPU_SHARED_") {
			l.Variables = append(l.Variables, name)
		}
	}
	variables, err := share.Parse(nil, env)
	if err != nil {
		return fmt.Errorf("container %q: %w", c.Name, err)
	}
	l.Request = p.Annotations.Or(variables)
	l.Request.Containers = nil
	if l.Request.Memory.Auto {
		return fmt.Errorf("container %q asks for memory=auto, but has the limit %v; leave memory out, and to use more while that is idle, give memory-limit", c.Name, l)
	}
	if gpus := l.Request.GPUs; gpus > 0 && l.Count%gpus != 0 {
		return fmt.Errorf("the limit %v of container %q does not split evenly over %d GPUs; make the limit a multiple of gpu-shared.io/gpus", l, c.Name, gpus)
	}
	p.Limits = append(p.Limits, l)
	if len(p.Limits) == 1 {
		return nil
	}
	switch last := p.Limits[len(p.Limits)-2]; {
	case last.Container == l.Container:
		return fmt.Errorf("container %q has limits on both %s and %s; keep one", c.Name, last.Resource, l.Resource)
	case last.PassesTo(l):
		return last.Agrees(l)
	case len(p.Annotations.Containers) > 0:
		return fmt.Errorf("gpu-shared.io/containers shares one GPU limit among containers, but %q and %q each have a limit; put it on only one", last.Container, c.Name)
	}
	return nil
}

// PassesTo reports whether kubelet gives the next limit the very same units, so that the two are one share.
func (l Limit) PassesTo(next Limit) bool {
	return l.Init && l.Resource == next.Resource && l.Count == next.Count
}

// Agrees refuses two limits that have the same units and ask for different things: kubelet does not say which of them it is starting.
func (l Limit) Agrees(next Limit) error {
	if reflect.DeepEqual(l.Request, next.Request) {
		return nil
	}
	return fmt.Errorf("containers %q and %q run one after the other on the same GPU allocation, but their GPU_SHARED_ variables differ; "+
		"give them the same values, or use the pod's annotations", l.Container, next.Container)
}

// Units gives how much of each extended resource kubelet must have free to admit a pod.
func Units(pod *core.Pod) map[string]int {
	running, most := map[string]int{}, map[string]int{}
	for i, c := range Containers(pod) {
		for name, count := range c.Resources.Limits {
			resource := string(name)
			if !strings.Contains(resource, "/") || count.IsZero() {
				continue
			}
			now := running[resource] + int(count.Value())
			if most[resource] = max(most[resource], now); i >= len(pod.Spec.InitContainers) || isSidecar(c) {
				running[resource] = now
			}
		}
	}
	return most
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
