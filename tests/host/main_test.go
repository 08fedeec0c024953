// Package host tests `setup host`. Each test changes the sandbox's loader cache, so none is parallel.
package host

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const MiB, GiB = lab.MiB, lab.GiB

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// machine has the simulated driver in the loader's cache, as a real one is, and gpu-shared installed and set up.
type machine struct {
	*lab.Node
	t lab.TB
}

func newMachine(t lab.TB, cards, config string, options ...func(*simgpu.Config)) machine {
	t.Helper()
	lab.AddUsers(t)
	m := machine{lab.NewNode(t, cards, append(options, func(c *simgpu.Config) { c.NvidiaSMI = lab.NvidiaSMI(t) })...), t}
	m.Configure(config)
	m.installDriverIn(m.Sim.LibraryDir())
	t.Cleanup(func() {
		lab.Check(t, os.Remove(driverConfig))
		lab.Output(t, m.CLI("setup", "host", "--undo"))
		lab.Output(t, exec.Command("ldconfig", "-X"))
	})
	lab.Output(t, m.CLI("setup", "host"))
	m.StartDaemon()
	return m
}

const driverConfig = "/etc/ld.so.conf.d/000-nvidia.conf"

func (m machine) installDriverIn(dir string) {
	m.t.Helper()
	lab.WriteFile(m.t, driverConfig, dir+"\n", 0o644)
	lab.Output(m.t, exec.Command("ldconfig", "-X"))
}

// plain makes a command a user's, with nothing in its environment that leads to a driver.
func plain(user string, cmd *exec.Cmd, env ...string) *exec.Cmd {
	cmd.Env = append(slices.DeleteFunc(cmd.Env, func(entry string) bool { return strings.HasPrefix(entry, "LD_LIBRARY_PATH=") }), env...)
	return lab.As(user, cmd)
}

func (m machine) probe() string { return lab.Built(m.t, "test/probe") }

// start runs the probe with no wrapper.
func (m machine) start(user string, env ...string) *probe.Probe {
	m.t.Helper()
	return probe.Start(m.t, plain(user, m.Command(m.probe()), env...))
}

// under runs a script under a user's exec. $0 is the probe.
func (m machine) under(user, keys, script string) *probe.Probe {
	m.t.Helper()
	return probe.Start(m.t, plain(user, m.Exec(lab.Keys(keys), "sh", "-c", script, m.probe())))
}

// checkShares checks the kind and the user of each share, oldest first.
func (m machine) checkShares(want ...string) client.Status {
	m.t.Helper()
	status := m.AwaitShares(len(want))
	for i, s := range status.Shares {
		if got := fmt.Sprint(s.Owner.Kind, " ", s.User); got != want[i] {
			m.t.Errorf("share %d is of %q, want %q", i, got, want[i])
		}
	}
	return status
}

func checkTotal(t *testing.T, p *probe.Probe, want uint64) {
	t.Helper()
	if got := p.Context(0).MemInfo().Total; got != want {
		t.Errorf("it sees %d MiB, want %d", got>>20, want>>20)
	}
}

// checkBare checks that a program may take a T4 whole, whatever is booked there.
func checkBare(p *probe.Probe) {
	p.Context(0).Alloc(14 * GiB)
	p.Close()
}
