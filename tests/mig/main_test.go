// Package mig tests partitions, in real containers on simulated cards.
package mig

import (
	"fmt"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

func memory(size string) lab.Request { return lab.Request{"memory": size} }

// run starts a container whose probe has a context.
func run(t *testing.T, engine lab.Engine, name string, request lab.Request) *probe.Probe {
	t.Helper()
	return probe.Start(t, engine.Run(lab.Container{Name: name, Request: request})).Context(0)
}

// refused checks that a container does not start, and is told why.
func refused(t *testing.T, engine lab.Engine, request lab.Request, words ...string) {
	t.Helper()
	lab.Fails(t, engine.Run(lab.Container{Request: request, Args: []string{"true"}}), words...)
}

// layout gives the simulator's own record of the first card, as in "3g.20gb@0 1g.5gb@6".
func layout(node *lab.Node) string {
	var bySlice [8]string
	for _, i := range node.Sim.Cards()[0].Instances {
		bySlice[i.Start] = fmt.Sprintf("%s@%d", i.Profile, i.Start)
	}
	return strings.Join(strings.Fields(strings.Join(bySlice[:], " ")), " ")
}

func awaitLayout(t *testing.T, node *lab.Node, want string) {
	t.Helper()
	lab.Await(t, fmt.Sprintf("the layout %q", want), func() bool { return layout(node) == want })
}

// heldAs gives a container's GPU and its partition's profile, or "soft".
func heldAs(t *testing.T, node *lab.Node, container string) string {
	t.Helper()
	status := node.Status()
	for _, s := range status.Shares {
		for _, g := range status.GPUs {
			if (s.Owner.ID == container || s.Owner.Name == container) && g.UUID == s.GPUs[0].UUID {
				if s.Partitioned() {
					return fmt.Sprint(g.Index, " ", s.GPUs[0].Partition.Profile)
				}
				return fmt.Sprint(g.Index, " soft")
			}
		}
	}
	return "nothing"
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}
