package compute

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// A busy machine can only take work from a tenant. So these tests assert what must not be
// exceeded, and wait for what must be reached. How exact the shares are is for the benchmarks.

// awaitParts waits for a period in which the tenants' parts of the time satisfy a condition.
func awaitParts(t *testing.T, node *lab.Node, what string, period time.Duration, holds func(each []float64) bool, loads ...*load) {
	t.Helper()
	lab.Await(t, what, func() bool {
		before := take(node, loads...)
		time.Sleep(period)
		each, _ := take(node, loads...).since(before)
		return holds(each)
	})
}

func awaitWork(t *testing.T, node *lab.Node, l *load, work time.Duration) {
	t.Helper()
	lab.Await(t, fmt.Sprint(work, " of work"), func() bool { return take(node, l).work[0] >= work })
}

func TestEveryRouteIsHeldToTheCeilingFromTheFirstLaunch(t *testing.T) {
	t.Parallel()
	options := []string{"--streams 0", "--streams 4", "--green", "--streams 0 --blocking", "--processes 3", "--burst 3", "--burst 20 --pause 1000000"}
	for _, route := range []string{"cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel", "cuGraphLaunch"} {
		options = append(options, "--route "+route, "--streams 0 --route "+route+"_ptsz")
	}
	for _, route := range []string{"cuLaunchCooperativeKernelMultiDevice", "cuLaunch", "cuLaunchGrid", "cuLaunchGridAsync"} {
		options = append(options, "--route "+route)
	}
	for _, option := range options {
		t.Run(option, func(t *testing.T) {
			t.Parallel()
			node := lab.NewNode(t, "h100")
			l := start(t, node, spec{limit: 20, kernel: 500 * us, options: option})
			began := time.Now()
			l.do("run")
			awaitWork(t, node, l, 350*ms)
			// What was launched counts, so that a deep queue would show too.
			launched := time.Duration(l.do("launched")[0])
			const credit, slack = 160 * ms, 100 * ms
			if taken := time.Since(began); launched > taken/5+credit+slack {
				t.Errorf("%v of work was launched in %v", launched, taken)
			}
		})
	}
}

func TestGuaranteesSplitTheCardAndCanBeChanged(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	first := run(t, node, spec{compute: 20, kernel: 2 * ms})[0]
	awaitWork(t, node, first, ms) // unpaced so far, with a deep queue
	second := run(t, node, spec{compute: 70, kernel: 2 * ms})[0]
	ratio := func(want float64) func([]float64) bool {
		return func(each []float64) bool { return each[0] > 0.8*want*each[1] && each[0] < 1.25*want*each[1] }
	}
	awaitParts(t, node, "20 to 70", time.Second, ratio(20.0/70), first, second)

	shares := node.Status().Shares
	if use := shares[0].Use[0]; use.GPUSeconds <= 0 || use.HeldSeconds <= 0 {
		t.Errorf("status gives the first tenant %+v", use)
	}
	lab.Output(t, node.CLI("set", string(shares[1].ID), "--compute", "10%"))
	awaitParts(t, node, "20 to 10", time.Second, ratio(2), first, second)
}

func TestStatusGivesTheGPUTimeThatATenantGot(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	l := run(t, node, spec{limit: 50, kernel: 5 * ms})[0]
	awaitWork(t, node, l, time.Second)
	l.do("rest")
	lab.Await(t, "status to agree with the card", func() bool {
		ratio := node.Status().Shares[0].Use[0].GPUSeconds / take(node, l).work[0].Seconds()
		return ratio > 0.8 && ratio < 1.25
	})
}

func TestCeilingCanBeSetOnARunningTenantAndLifted(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	l := run(t, node, spec{kernel: 200 * us})[0]
	awaitWork(t, node, l, ms)
	id := string(node.Status().Shares[0].ID)
	lab.Output(t, node.CLI("set", id, "--compute-limit", "10%"))
	lab.Await(t, "the tenant to be held", func() bool { return node.Status().Shares[0].Use[0].HeldSeconds > 0.1 })
	awaitParts(t, node, "a tenth", 500*ms, func(each []float64) bool { return each[0] > 5 && each[0] < 15 }, l)
	lab.Output(t, node.CLI("set", id, "--compute-limit", "100%"))
	awaitParts(t, node, "the whole card", 200*ms, func(each []float64) bool { return each[0] > 80 }, l)
}

// Its first kernel looks like one that waits for the next launch, which is therefore let through.
func TestCeilingHoldsKernelsOfOverASecond(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	l := run(t, node, spec{limit: 50, kernel: 1200 * ms})[0]
	awaitWork(t, node, l, ms)
	used := func() time.Duration { return node.Sim.Cards()[0].Work[l.pids[0]].GPUTime }
	lab.Await(t, "the card to fall idle", func() bool {
		before := used()
		time.Sleep(300 * ms)
		return used() == before
	})
}

func TestStoppedOrKilledTenantHoldsUpNobody(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "h100")
			loads := run(t, node, spec{compute: 5, kernel: 5 * ms}, spec{compute: 95, kernel: 5 * ms})
			awaitWork(t, node, loads[1], 500*ms)
			// Its parent lives on, and so does its share.
			lab.Check(t, syscall.Kill(loads[1].pids[0], signal))
			awaitParts(t, node, "the whole card", 300*ms, func(each []float64) bool { return each[0] > 80 }, loads[0])
		})
	}
}

func TestTenantThatScribblesOnItsPageStarvesNobody(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	start(t, node, spec{compute: 50})
	honest := run(t, node, spec{compute: 50, kernel: 5 * ms})[0]
	page, err := os.OpenFile(filepath.Join(node.StateDir(), "shares", string(node.Status().Shares[0].ID), "usage"), os.O_WRONLY, 0)
	lab.Check(t, err)
	defer page.Close()
	info, err := page.Stat()
	lab.Check(t, err)
	junk, random := make([]byte, info.Size()), rand.NewChaCha8([32]byte{})
	lab.Await(t, "a second of work", func() bool {
		_, _ = random.Read(junk)
		_, err := page.WriteAt(junk, 0)
		lab.Check(t, err)
		return take(node, honest).work[0] > time.Second
	})
}

func TestGatesOpenWhenTheDaemonDiesAndCloseWhenItIsBack(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	// One kernel is 20 s of this ceiling, so the gate is sure to be closed.
	l := run(t, node, spec{limit: 1, kernel: 200 * ms})[0]
	held := func() bool { return node.Status().Shares[0].Use[0].HeldSeconds > 0.3 }
	lab.Await(t, "the tenant to be held", held)
	launched := l.do("launched")[0]
	node.KillDaemon()

	// This clock stands still whenever the machine keeps a sleeper waiting.
	var waited time.Duration
	for ; l.do("launched")[0] == launched; waited += 20 * ms {
		if time.Sleep(20 * ms); waited > time.Second {
			t.Fatal("the gate is still closed after a second")
		}
	}
	awaitWork(t, node, l, time.Duration(launched)+400*ms)
	node.StartDaemon()
	lab.Await(t, "the tenant to be held again", held)
}

func TestTenantThatGoesAroundItsGateIsReported(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	run(t, node, spec{compute: 30, kernel: ms}, spec{limit: 10, kernel: ms, options: "--driver " + node.CopyOfDriver()})
	var events []client.Event
	lab.Await(t, "an event", func() bool {
		for decoder := json.NewDecoder(strings.NewReader(lab.Output(t, node.CLI("events", "--json")))); decoder.More(); {
			var event client.Event
			lab.Check(t, decoder.Decode(&event))
			events = append(events, event)
		}
		return len(events) > 0
	})
	if culprit := node.Status().Shares[1].ID; len(events) != 1 || events[0].Kind != client.EventUngated || events[0].Share != culprit {
		t.Errorf("got %+v, want one event about share %s", events, culprit)
	}
}

func TestHungCardLeavesPacingAlone(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "h100")
	l := run(t, node, spec{limit: 20, kernel: 2 * ms})[0]
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Hung })
	defer node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Healthy })
	began := time.Now()
	awaitWork(t, node, l, 700*ms)
	if taken := time.Since(began); taken < 2200*ms {
		t.Errorf("700ms of work took only %v", taken)
	}
}

func scene(t *testing.T, node *lab.Node, request lab.Request, words string) *lab.Process {
	t.Helper()
	return lab.Start(t, node.Exec(request, append([]string{lab.Built(t, "test/scenes")}, strings.Fields(words)...)...))
}

func expectSuccess(t *testing.T, processes ...*lab.Process) {
	t.Helper()
	for _, p := range processes {
		if status := p.Wait(); status != 0 || p.Stderr() != "" {
			t.Errorf("the scene ended with status %d", status)
		}
	}
}

func TestPacedProgramsRunAsTheyWouldUnpaced(t *testing.T) {
	t.Parallel()
	for name, words := range map[string]string{
		"capture succeeds":                         "capture",
		"streams and contexts come and go":         "churn",
		"work that waits for the program finishes": "blocked",
		"blocking streams stay independent":        "order",
		"a stream waits for no later launch":       "later",
		"a green context stays the program's":      "green",
		"recapture succeeds":                       "recapture",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			request := spec{limit: 60}.request()
			expectSuccess(t, scene(t, lab.NewNode(t, "h100"), request, words))
			for _, sanitizer := range []string{"address", "thread"} {
				node := lab.NewNode(t, "h100")
				lab.Output(t, node.Command("cp", lab.Built(t, "test/intercept/"+sanitizer+"/libcuda.so.1"), node.Install()+"/libexec/gpu-shared/host"))
				// Older sanitizers cannot cope with the randomised addresses of newer kernels.
				cmd := node.Exec(request, "setarch", "-R", lab.Built(t, "test/"+sanitizer+"/scenes"), words)
				cmd.Env = append(cmd.Env, "TSAN_OPTIONS=atexit_sleep_ms=0 suppressions="+lab.Source("tests/intercept/testdata/tsan.supp"),
					"LSAN_OPTIONS=print_suppressions=0 suppressions="+lab.Source("tests/intercept/testdata/lsan.supp"))
				expectSuccess(t, lab.Start(t, cmd))
			}
		})
	}
}

func TestTenantsWhoseKernelsWaitOnEachOtherAcrossTwoCardsFinish(t *testing.T) {
	t.Parallel()
	for name, specs := range map[string][]spec{
		"guarantees": {{compute: 30}, {compute: 70}},
		"ceilings":   {{limit: 40}, {compute: 20, limit: 60}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "h100,h100")
			var sides []*lab.Process
			for side, s := range specs {
				request := s.request()
				request["gpus"], request["devices"] = "2", "0,1"
				// The second side is late, so that the first spends its credit spinning.
				sides = append(sides, scene(t, node, request, fmt.Sprint("meet ", side, " 40 ", 600*side)))
			}
			expectSuccess(t, sides...)
		})
	}
}

func TestKernelThatWaitsForALaunchAtItsOwnClosedGateFinishes(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "h100")
	script := `"$0" meet 0 1 0 & "$0" meet 1 1 700 && wait $!`
	expectSuccess(t, lab.Start(t, node.Exec(spec{limit: 30}.request(), "sh", "-c", script, lab.Built(t, "test/scenes"))))
}
