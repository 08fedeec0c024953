// Package watchdog tests whom the daemon kills and spares, and what it makes of a crash, in real
// containers on simulated cards.
package watchdog

import (
	"flag"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB

	killed = 128 + 9
	// realDriver is where a tenant finds the driver that our library stands in for.
	realDriver = "/.gpu-shared/driver/libcuda.so"
)

var (
	seed  = flag.Uint64("seed", 1, "of the random tests")
	scale = flag.Int("scale", 1, "how many times longer the random tests run")
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

func memory(size string) lab.Request { return lab.Request{"memory": size} }

// container is a running one, whose first process is a probe.
type container struct {
	*probe.Probe
	t    testing.TB
	runc *lab.Runc
	name string
}

func run(t testing.TB, runc *lab.Runc, name string, request lab.Request) container {
	t.Helper()
	return container{probe.Start(t, runc.Run(lab.Container{Name: name, Request: request})), t, runc, name}
}

// enter starts another probe in the container, and gives its pid on the host.
func (c container) enter() (*probe.Probe, int) {
	c.t.Helper()
	cmd, hostPID := c.runc.Enter(c.name, lab.ProbePath)
	return probe.Start(c.t, cmd), hostPID()
}

// rogue starts a process in the container that goes around our library, and has a context.
func (c container) rogue() (*probe.Probe, int) {
	c.t.Helper()
	p, pid := c.enter()
	p.Must("driver %s", realDriver)
	return p.Context(0), pid
}

// overrun has a rogue take memory, and checks that it is killed for that.
func overrun(t testing.TB, rogue *probe.Probe, size uint64) {
	t.Helper()
	_, _ = rogue.Do("alloc %d", size) // it may not live to answer
	checkKilled(t, rogue)
}

func checkKilled(t testing.TB, p *probe.Probe) {
	t.Helper()
	if status := p.Wait(); status != killed {
		t.Fatalf("the process ended with status %d, and not by SIGKILL", status)
	}
}

// checkFills checks that a tenant with a context gets all of its cap but what the library keeps back.
func checkFills(t testing.TB, node *lab.Node, c container, size uint64) {
	t.Helper()
	lab.Await(t, c.name+" to hold its whole cap", func() bool {
		_, _ = c.Do("fill")
		return uint64(shareOf(t, node, c.name).Use[0].Memory) >= size-min(size/16, 128*MiB)-2*MiB
	})
}

func shareOf(t testing.TB, node *lab.Node, container string) client.ShareStatus {
	t.Helper()
	for _, s := range node.Status().Shares {
		if s.Owner.ID == container {
			return s
		}
	}
	t.Fatalf("%s has no share", container)
	return client.ShareStatus{}
}

// checkKills checks that the watchdog has killed these pids, in this order, and no other.
func checkKills(t testing.TB, node *lab.Node, pids ...int) []client.Event {
	t.Helper()
	kills := node.Events(client.EventKill)
	same := len(kills) == len(pids)
	for i := 0; same && i < len(pids); i++ {
		same = kills[i].Process.PID == pids[i]
	}
	if !same {
		t.Fatalf("the kills are %+v, want those of pids %v", kills, pids)
	}
	return kills
}
