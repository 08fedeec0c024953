// Package node tests the daemon's bookkeeping through its programs: what it hands on and when,
// what a slow driver may hold up, and what it tells.
package node

import (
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
