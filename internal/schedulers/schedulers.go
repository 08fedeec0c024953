// Package schedulers reads the limits that other schedulers set for a container.
package schedulers

import (
	"fmt"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// PodAnnotations are the patterns of those that an engine must pass on from a pod, besides ours.
var PodAnnotations = []string{volcanoIndex, kaiMemory, kaiFraction + "*", kaiPrefix + "*"}

// Container is what a limit is read from.
type Container struct {
	// Name is the container's in its pod.
	Name        string
	Annotations map[string]string
	Env         []string
	// Cards is how many GPUs the container was given by name.
	Cards int
}

func (c Container) variable(name string) string {
	return strings.TrimSpace(toolkit.Variable(c.Env, name))
}

// A form is one scheduler's way of writing a limit.
type form struct {
	// names turn it on in the config.
	names []string
	// given reports whether a container has a limit in this form.
	given func(Container) bool
	// read gives a zero request if there is nothing to enforce.
	read func(Container) (share.Request, error)
}

// Of several that a container was given, the first counts.
var forms = []form{
	{[]string{"volcano"}, has(volcanoAllocated), readVolcano},
	{[]string{"hami", "volcano"}, has(hamiMemory, hamiMemory+"_0"), readHAMi},
	{[]string{"kai"}, givenByKAI, readKAI},
	{[]string{"alibaba"}, has(alibabaContainer), readAlibaba},
	{[]string{"clearml"}, has(clearMLFractions), readClearML},
	{[]string{"nvidia"}, has(nvidiaLimit), readNVIDIA},
}

func has(variables ...string) func(Container) bool {
	return func(c Container) bool {
		return slices.ContainsFunc(variables, func(name string) bool { return c.variable(name) != "" })
	}
}

// Names gives the names by which the config turns each form on.
func Names() []string {
	names := make([]string, len(forms))
	for i, f := range forms {
		names[i] = f.names[0]
	}
	return names
}

// Given reports whether a container has a limit in any form, whether or not the config turns it on.
func Given(c Container) bool {
	return slices.ContainsFunc(forms, func(f form) bool { return f.given(c) })
}

// Read gives the limit that one of the named schedulers set, as a request, or a zero one.
func Read(names []string, c Container) (share.Request, error) {
	for _, f := range forms {
		if !f.given(c) || !slices.ContainsFunc(f.names, func(name string) bool { return slices.Contains(names, name) }) {
			continue
		}
		r, err := f.read(c)
		if err != nil {
			return share.Request{}, fmt.Errorf("the limit from %s cannot be enforced: %w", f.names[0], err)
		}
		return r, nil
	}
	return share.Request{}, nil
}
