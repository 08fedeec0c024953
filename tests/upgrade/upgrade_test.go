// Package upgrade runs today's programs together with those of the release that build.mk names.
package upgrade

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB
)

var request = lab.Request{"memory": "2Gi", "compute-limit": "20%"}

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// released returns a path in the release's built checkout.
func released(t *testing.T, path string) string {
	t.Helper()
	dir := lab.Built(t, "released")
	if _, err := os.Stat(filepath.Join(dir, ".built")); err != nil {
		lab.Unavailable(t, "this needs the last release from git's history: "+
			"in a shallow clone run `git fetch --unshallow`, then `make test-builds`")
	}
	return filepath.Join(dir, path)
}

// install puts folders of a build in place as a package manager does: each file is a new one, and
// whoever has the old one open or mounted keeps it.
func install(t *testing.T, prefix string, folders ...string) {
	t.Helper()
	lab.Output(t, exec.Command("cp", append([]string{"--archive", "--remove-destination", "--target-directory", prefix}, folders...)...))
}

// releasedNode returns a node that runs the release, and a function that installs today's files.
func releasedNode(t *testing.T, config string) (node *lab.Node, upgradeFiles func()) {
	t.Helper()
	node = lab.NewNode(t, "t4")
	node.Configure(config)
	prefix := node.Install()
	install(t, prefix, released(t, "build/bin"), released(t, "build/libexec"))
	node.StartDaemon()
	if version := node.Status().Version; version != "released" {
		t.Fatalf("the daemon's version is %q", version)
	}
	return node, func() { install(t, prefix, lab.Built(t, "bin"), lab.Built(t, "libexec")) }
}

func restartDaemon(node *lab.Node) {
	node.StopDaemon()
	node.StartDaemon()
}

// startContainer starts the container "tenant", which takes 512Mi of its 2Gi.
func startContainer(t *testing.T, runc *lab.Runc) *probe.Probe {
	t.Helper()
	image := lab.NewImage(t)
	image.Install(lab.Built(t, "test/load"), "/bin/load")
	p := probe.Start(t, runc.Run(lab.Container{Name: "tenant", Request: request, Image: image})).Context(0)
	p.Alloc(512 * MiB)
	return p
}

// checkContainer checks that startContainer's container is capped, throttled and watched, and that
// its share ends with it.
func checkContainer(t *testing.T, node *lab.Node, runc *lab.Runc, first *probe.Probe) {
	t.Helper()
	later := probe.Start(t, runc.Exec("tenant", lab.ProbePath))
	if total := later.Total(0); total != 2*GiB {
		t.Errorf("a new process sees %d MiB", total/MiB)
	}
	later.Close()
	checkCapped(t, node, first)
	checkThrottled(t, node, runc.Exec("tenant", "/bin/load", "--kernel", "2000000"))

	rogue := probe.Start(t, runc.Exec("tenant", lab.ProbePath))
	rogue.Must("driver /.gpu-shared/driver/libcuda.so")
	_, _ = rogue.Context(0).Do("alloc %d", 4*GiB) // it may not live to answer
	if status := rogue.Wait(); status != 128+9 {
		t.Errorf("a process that passed the cap ended with status %d", status)
	}
	lab.Await(t, "the kill's event", func() bool { return len(node.Events(client.EventKill)) == 1 })

	if status := first.Close(); status != 0 {
		t.Errorf("the container ended with status %d", status)
	}
	node.AwaitEmpty()
}

// checkCapped checks that the node's one tenant, which holds 512Mi, has a cap of 2Gi that `set` can raise.
func checkCapped(t *testing.T, node *lab.Node, p *probe.Probe) {
	t.Helper()
	status := node.AwaitShares(1)
	if booked := status.GPUs[0].Booked; booked != 2*GiB {
		t.Errorf("%v is booked", booked)
	}
	p.Refused(1536 * MiB)
	lab.Output(t, node.CLI("set", string(status.Shares[0].ID), "--memory", "3Gi"))
	p.Alloc(1536 * MiB)
	p.Refused(GiB)
	lab.Await(t, "the daemon to see the tenant's memory", func() bool { return node.Status().Shares[0].Use[0].Memory >= 2*GiB })
}

// checkThrottled runs a load of 2 ms kernels in a share with a compute-limit of 20%.
func checkThrottled(t *testing.T, node *lab.Node, cmd *exec.Cmd) {
	t.Helper()
	input, err := cmd.StdinPipe()
	lab.Check(t, err)
	output, err := cmd.StdoutPipe()
	lab.Check(t, err)
	load := lab.Start(t, cmd)
	_, err = bufio.NewReader(output).ReadString('\n') // it has its context
	lab.Check(t, err)

	began := time.Now()
	fmt.Fprintln(input, "run")
	var work time.Duration
	lab.Await(t, "600 ms of work", func() bool {
		work = 0
		for _, w := range node.Sim.Cards()[0].Work {
			work += time.Duration(w.Kernels) * 2 * time.Millisecond
		}
		return work >= 600*time.Millisecond
	})
	// A tenant starts with some credit, so the bound is well above 20%.
	if taken := time.Since(began); work > taken/2 {
		t.Errorf("it did %v of work in %v", work, taken)
	}
	input.Close()
	load.Wait()
}

func TestContainerOfTheReleaseSurvivesAnUpgrade(t *testing.T) {
	t.Parallel()
	node, upgradeFiles := releasedNode(t, "")
	runc := node.Runc()
	tenant := startContainer(t, runc)
	before := node.Status().Shares[0].ID

	upgradeFiles()
	restartDaemon(node)
	if status := node.AwaitShares(1); status.Version == "released" || status.Shares[0].ID != before {
		t.Fatalf("after the upgrade: %+v", status)
	}
	checkContainer(t, node, runc, tenant)
}

func TestReleasedLibraryWorksOnTodaysPages(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	install(t, node.Install(), released(t, "build/libexec"))
	node.StartDaemon()
	runc := node.Runc()
	checkContainer(t, node, runc, startContainer(t, runc))
}

func TestExecOfTheReleaseSurvivesAnUpgrade(t *testing.T) {
	t.Parallel()
	node, upgradeFiles := releasedNode(t, "")
	tenant := probe.Start(t, node.Exec(request)).Context(0)
	tenant.Alloc(512 * MiB)

	upgradeFiles()
	restartDaemon(node)
	checkCapped(t, node, tenant)
	if status := tenant.Close(); status != 0 {
		t.Errorf("exec ended with status %d", status)
	}
	node.AwaitEmpty()
}
