package watchdog

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestOverrunIsKilledAndExplainedAndItsNeighbourGetsItsWholeCap(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	greedy, neighbour := run(t, runc, "greedy", memory("2Gi")), run(t, runc, "neighbour", memory("8Gi"))
	greedy.Context(0).Alloc(GiB)
	neighbour.Context(0)

	rogue, pid := greedy.rogue()
	overrun(t, rogue, 8*GiB)
	checkFills(t, node, neighbour, 8*GiB)
	greedy.Alloc(256 * MiB)

	kill := checkKills(t, node, pid)[0]
	if kill.Owner.ID != "greedy" || kill.GPU != node.Sim.Cards()[0].UUID || kill.Cap != 2*share.GiB || kill.Use != 9*share.GiB+2*156*share.MiB {
		t.Errorf("the event is %+v", kill)
	}
	story := []string{"killed pid " + fmt.Sprint(pid), "greedy", "GPU 0 (RTX 2080 Ti)", "9.3Gi", "cap of 2Gi"}
	lab.CheckHas(t, rogue.Stderr(), story...)
	lab.AwaitHas(t, node.Daemon.Stderr, story...)
	node.KillDaemon()
	node.StartDaemon()
	lab.CheckHas(t, lab.Output(t, node.CLI("events")), story...)
}

func TestOverrunIsKilledUnderEachEngine(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	for _, name := range []string{"docker-26", "containerd-2"} {
		t.Run(name, func(t *testing.T) {
			node := lab.StartNode(t, "rtx2080ti")
			rogue := probe.Start(t, node.Engine(name).Run(lab.Container{Name: "greedy", Request: memory("1Gi")}))
			rogue.Must("driver %s", realDriver)
			overrun(t, rogue.Context(0), GiB)
			lab.CheckHas(t, rogue.Stderr(), "gpu-shared: killed", "greedy", "cap of 1Gi")
			node.AwaitEmpty()
		})
	}
}

func TestKillContainerEndsTheContainerAndNoOther(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	runc := node.Runc()
	greedy := run(t, runc, "greedy", lab.Request{"memory": "1Gi", "on-overrun": "kill-container"})
	neighbour := run(t, runc, "neighbour", memory("1Gi"))
	rogue, _ := greedy.rogue()
	overrun(t, rogue, GiB)
	checkKilled(t, greedy.Probe)
	neighbour.Context(0).Alloc(512 * MiB)
	node.AwaitShares(1)
}

func TestReportModeRecordsAnOverrunOnceAndKillsNothing(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	node.Configure("[watchdog]\naction = \"report\"\n")
	node.StartDaemon()
	rogue, _ := run(t, node.Runc(), "greedy", memory("1Gi")).rogue()
	rogue.Alloc(GiB)
	for range 5 { // each takes a sample
		if layers := shareOf(t, node, "greedy").Layers; slices.Contains(layers, client.LayerWatchdog) {
			t.Fatalf("status says that the share is held by %v", layers)
		}
	}
	rogue.Alloc(GiB)
	checkKills(t, node)
	if reports := node.Events(client.EventOverrun); len(reports) != 1 || !strings.HasPrefix(reports[0].Message, "would have killed") {
		t.Errorf("the reports are %+v", reports)
	}
}

func hold(t *testing.T, node *lab.Node, card, pid int, size uint64, lists simgpu.List) {
	t.Helper()
	release, err := node.Sim.Hold(card, pid, size, lists)
	lab.Check(t, err)
	t.Cleanup(release)
}

func TestGraphicsMemoryCountsAndCountsOnce(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	tenant := run(t, node.Runc(), "tenant", memory("1Gi"))
	both, bothPID := tenant.enter()
	hold(t, node, 0, bothPID, 600*MiB, simgpu.Compute|simgpu.Graphics)
	if used := shareOf(t, node, "tenant").Use[0].Memory; used != 600*share.MiB {
		t.Errorf("a process in two lists counts as %v", used)
	}
	draws, pid := tenant.enter()
	hold(t, node, 0, pid, 700*MiB, simgpu.Graphics)
	checkKilled(t, draws)
	both.Must("pid")
	checkKills(t, node, pid)
}

func TestUseOfACardThatWasNotGrantedIsKilled(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4")
	tenant := run(t, node.Runc(), "tenant", lab.Request{"memory": "4Gi", "devices": "0"})
	tenant.Context(0)
	stray, pid := tenant.enter()
	hold(t, node, 1, pid, 100*MiB, simgpu.Compute)
	checkKilled(t, stray)
	lab.CheckHas(t, checkKills(t, node, pid)[0].Message, "GPU 1", "not granted")
	tenant.Alloc(GiB)
}

func TestExecIsWatchedWithADaemonAndWithout(t *testing.T) {
	t.Parallel()
	for _, daemon := range []bool{false, true} {
		for action, wantAfter := range map[string]bool{"kill-process": true, "kill-container": false} {
			t.Run(fmt.Sprintf("daemon=%v/%s", daemon, action), func(t *testing.T) {
				node := lab.NewNode(t, "t4")
				if daemon {
					node.StartDaemon()
				}
				outsider := probe.Start(t, node.Command(lab.Built(t, "test/probe"))).Context(0)
				outsider.Alloc(4 * GiB)

				// It clears what exec gave it, and so has the driver itself.
				script := `LD_LIBRARY_PATH=$1 "$0" "context 0" "alloc 2147483648" wait; sleep 2; echo after`
				p := lab.Start(t, node.Exec(lab.Request{"memory": "1Gi", "on-overrun": action},
					"sh", "-c", script, lab.Built(t, "test/probe"), filepath.Dir(node.CopyOfDriver())))
				if status := p.Wait(); strings.Contains(p.Stdout(), "after") != wantAfter || (status == killed) == wantAfter {
					t.Errorf("it printed %q and ended with status %d", p.Stdout(), status)
				}
				lab.CheckHas(t, p.Stderr(), "killed pid", "cap of 1Gi")
				outsider.Alloc(GiB)
			})
		}
	}
}

func TestDriversOwnLimitRefusesFirstAndTheWatchdogStaysBehindIt(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4", func(c *simgpu.Config) { c.CgroupLimits = true })
	tenant := container{t: t, runc: node.Runc(), name: "tenant"}
	tenant.Probe = probe.Start(t, tenant.runc.Run(lab.Container{Name: "tenant", Request: memory("1Gi"), Env: []string{"NVIDIA_GPU_MEMORY_LIMIT=8192"}}))
	want := []client.Layer{client.LayerDriver, client.LayerLibrary, client.LayerWatchdog}
	if layers := shareOf(t, node, "tenant").Layers; !slices.Equal(layers, want) {
		t.Errorf("the share is held by %v, want %v", layers, want)
	}
	rogue, pid := tenant.rogue()
	rogue.Refused(GiB)
	lab.Output(t, node.CLI("set", "tenant", "--memory", "2Gi"))
	rogue.Alloc(GiB)
	rogue.Refused(GiB)

	lab.Output(t, node.CLI("set", "tenant", "--memory", "1Gi", "--force")) // the driver takes nothing back
	checkKilled(t, rogue)
	checkKills(t, node, pid)
}
