// Package e2e tests the built programs together, in real containers, on simulated cards.
package e2e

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

// onEach runs test side by side, once for each name.
func onEach(t *testing.T, names []string, test func(t *testing.T, name string)) {
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, name)
		})
	}
}

func memory(size string) lab.Request { return lab.Request{"memory": size} }

// checkCap checks that a probe, whose tenant holds no more than two contexts and little else, is
// told of its cap in every report, and is held to it.
func checkCap(t *testing.T, p *probe.Probe, size uint64) {
	t.Helper()
	p.Context(0)
	if device, context := p.Total(0), p.MemInfo().Total; device != size || context != size {
		t.Errorf("CUDA's totals are %d and %d MiB, want %d", device/MiB, context/MiB, size/MiB)
	}
	p.Refused(size)
	p.Free(p.Alloc(size / 4))
}

// checkContainerCap is checkCap for a container, where NVML's first card is CUDA's too.
func checkContainerCap(t *testing.T, p *probe.Probe, size uint64) {
	t.Helper()
	checkCap(t, p, size)
	if total := p.NVML(0).Total; total != size {
		t.Errorf("NVML's total is %d MiB, want %d", total/MiB, size/MiB)
	}
}

// checkOneCap checks that probes of a tenant with a cap of 4Gi draw on the same memory.
func checkOneCap(t *testing.T, probes ...*probe.Probe) {
	t.Helper()
	for _, p := range probes {
		p.Context(0)
	}
	for i, holder := range probes {
		held := holder.Alloc(2 * GiB)
		probes[(i+1)%len(probes)].Refused(2 * GiB)
		holder.Free(held)
	}
}
