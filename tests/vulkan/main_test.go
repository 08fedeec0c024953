// Package vulkan tests the Vulkan layer with the real loader, on simulated cards over Mesa's software driver.
package vulkan

import (
	"errors"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	MiB, GiB = lab.MiB, lab.GiB
	// The simulated driver's heaps, and its types of memory.
	card, host, window = 0, 1, 2
	// deviceCost is what it takes for each device.
	deviceCost = 38 * MiB
	// outOfMemory is VK_ERROR_OUT_OF_DEVICE_MEMORY, and CUDA's error too.
	outOfMemory = probe.Code(2)
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

type program struct {
	*probe.Probe
	t lab.TB
}

func newNode(t lab.TB, cards string) *lab.Node {
	return lab.StartNode(t, cards, lab.WithVulkan(t))
}

func launch(t lab.TB, cmd *exec.Cmd) program {
	return program{probe.Start(t, lab.Validated(t, cmd)), t}
}

// onCard starts a program that has a device on its first card.
func onCard(t lab.TB, cmd *exec.Cmd) program {
	p := launch(t, cmd)
	p.Must("start 3")
	p.Must("use 0 1")
	return p
}

func inShare(t lab.TB, node *lab.Node, keys string) *exec.Cmd {
	return node.Exec(lab.Keys(keys), lab.VulkanProbe(t)...)
}

func (p program) number(format string, args ...any) uint64 {
	p.t.Helper()
	n, err := strconv.ParseUint(p.Must(format, args...)[0], 10, 64)
	lab.Check(p.t, err)
	return n
}

func (p program) want(want string, format string, args ...any) {
	p.t.Helper()
	if got := p.Must(format, args...); !slices.Equal(got, strings.Fields(want)) {
		p.t.Errorf("%s gives %q, want %q", format, got, want)
	}
}

func (p program) refused(format string, args ...any) {
	p.t.Helper()
	if _, err := p.Do(format, args...); !errors.Is(err, outOfMemory) {
		p.t.Errorf("%s %v gives %v", format, args, err)
	}
}

// awaitLeft waits until the budget has that much.
func (p program) awaitLeft(want uint64) {
	p.t.Helper()
	var last uint64
	defer func() {
		if last != want {
			p.t.Logf("the budget has %d KiB left, want %d", last>>10, want>>10)
		}
	}()
	lab.Await(p.t, "the budget", func() bool { last = p.number("left 0 0"); return last == want })
}
