package simgpu_test

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func buildScenarios(t testing.TB, flags ...string) string {
	t.Helper()
	sources, err := filepath.Glob("testdata/*.c")
	lab.Check(t, err)
	program := filepath.Join(lab.TempDir(t), "scenarios")
	lab.Output(t, exec.Command("gcc", slices.Concat(flags, sources, []string{
		"-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-isystem", lab.Headers(t, "13"),
		"-L", lab.Built(t, "simgpu"), "-lcuda", "-o", program,
	})...))
	return program
}

func runScenarios(t *testing.T, program string) {
	list := lab.Output(t, command(start(t, simgpu.Config{Models: "t4"}), program))
	if !strings.Contains(list, "peer_") {
		t.Fatalf("the scenarios are not listed: %q", list)
	}
	for name := range strings.FieldsSeq(list) {
		if !strings.HasPrefix(name, "peer_") {
			t.Run(name, func(t *testing.T) {
				n := start(t, simgpu.Config{Models: "t4,t4"})
				// So that one peer's memory does not come back while the next one measures.
				n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = time.Hour })
				lab.Output(t, command(n, program, name))
			})
		}
	}
}

func TestCUDA(t *testing.T) {
	program := buildScenarios(t)
	runScenarios(t, program)
	t.Run("work is recorded for each process", func(t *testing.T) { testWorkRecord(t, program) })
	t.Run("an event waits for its turn unless told not to", func(t *testing.T) {
		for skip, want := range map[bool]string{false: "600", true: "0"} { // NOT_READY, SUCCESS
			n := start(t, simgpu.Config{Models: "t4"})
			n.Tune(func(k *simgpu.Knobs) { k.Turn, k.EventsSkipTurn = time.Hour, skip })
			equal(t, "the query", lab.Output(t, command(n, program, "peer_records_beside_a_turn_that_never_ends")), want)
		}
	})
	t.Run("killed and stopped processes harm nobody", func(t *testing.T) { testKills(t, program) })
}

func TestSanitizedClientsRun(t *testing.T) {
	lab.Slow(t)
	for _, sanitizers := range []string{"address,undefined", "thread"} {
		t.Run(sanitizers, func(t *testing.T) {
			runScenarios(t, buildScenarios(t, "-fsanitize="+sanitizers, "-fno-sanitize-recover=all"))
		})
	}
}

// compute starts a process that runs that many kernels.
func compute(t *testing.T, n *simgpu.Node, program string, kernel time.Duration, count uint64) (*lab.Process, int) {
	t.Helper()
	cmd := command(n, program, "peer_computes")
	order := binary.NativeEndian
	cmd.Stdin = bytes.NewReader(order.AppendUint64(order.AppendUint64(nil, uint64(kernel)), count))
	p := lab.Start(t, cmd)
	return p, cmd.Process.Pid
}

func testWorkRecord(t *testing.T, program string) {
	n := start(t, simgpu.Config{Models: "t4"})
	began := time.Now()
	short, shortPID := compute(t, n, program, 20*time.Microsecond, 5000)
	long, longPID := compute(t, n, program, 20*time.Millisecond, 5)
	equal(t, "statuses", short.Wait()+long.Wait(), 0)
	if took := time.Since(began); took < 200*time.Millisecond {
		t.Errorf("one card did 200ms of work in %v", took)
	}
	equal(t, "work", n.Cards()[0].Work, map[int]simgpu.Work{
		shortPID: {GPUTime: 100 * time.Millisecond, Kernels: 5000},
		longPID:  {GPUTime: 100 * time.Millisecond, Kernels: 5},
	})
}

func testKills(t *testing.T, program string) {
	n := start(t, simgpu.Config{Models: "t4"})
	n.Tune(func(k *simgpu.Knobs) {
		k.ReturnDelay, k.ContextTime, k.AllocTime, k.Switch = 0, 0, 0, 0
	})
	random := rand.New(rand.NewPCG(1, 1))
	var stopped []*lab.Process
	for round := range 60 {
		victim := lab.Start(t, command(n, program, "peer_hammers"))
		lab.Await(t, "the victim to start", func() bool { return victim.Stdout() != "" })
		worker, pid := compute(t, n, program, time.Microsecond, 3000)
		time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
		if round%2 == 0 {
			victim.Stop(syscall.SIGKILL)
		} else {
			victim.Signal(syscall.SIGSTOP)
			stopped = append(stopped, victim)
		}
		equal(t, "the worker's status", worker.Wait(), 0)
		equal(t, "its work", n.Cards()[0].Work[pid], simgpu.Work{GPUTime: 3 * time.Millisecond, Kernels: 3000})
	}
	for _, victim := range stopped {
		equal(t, "what a stopped process wrote", victim.Stderr(), "")
		victim.Stop(syscall.SIGKILL)
	}
	equal(t, "memory in use", n.Cards()[0].Used, 0)
	p := startProbe(t, n).Context(0)
	p.Fill()
	card := n.Cards()[0]
	equal(t, "a full card", card.Used, card.Total-card.Reserved)
}

func TestEntryPointsAreThoseOfARealDriver(t *testing.T) {
	simulated := lab.Built(t, "simgpu/libcuda.so")
	file, err := elf.Open(simulated)
	lab.Check(t, err)
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	lab.Check(t, err)
	args := []string{"testdata/entries.py", simulated, lab.RealDriver(t, "595") + "/libcuda.so.1"}
	for _, symbol := range symbols {
		// Recapture is newer than that driver.
		if symbol.Section != elf.SHN_UNDEF && elf.ST_TYPE(symbol.Info) == elf.STT_FUNC && !strings.Contains(symbol.Name, "Recapture") {
			args = append(args, symbol.Name)
		}
	}
	lab.Output(t, exec.Command(lab.Python(t), args...))
}

func TestPythonClientsRun(t *testing.T) {
	lab.Slow(t)
	lab.Output(t, command(start(t, simgpu.Config{Models: "rtx2080ti"}), lab.Python(t), "testdata/real_clients.py"))
}

func TestAMissingSymbolIsMissingByEveryRoute(t *testing.T) {
	n := start(t, simgpu.Config{Models: "t4", Without: []string{"cuMemCreate"}})
	const script = `
import ctypes
cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
for name in "cuMemCreate", "cuMemRelease":
    print(hasattr(cuda, name), cuda.cuGetProcAddress(name.encode(), ctypes.byref(found), 12000, None))
print(hasattr(ctypes.CDLL("libnvidia-ml.so.1"), "nvmlDeviceSetMemoryLimits_v1"))`
	output := lab.Output(t, command(n, lab.Python(t), "-c", script))
	equal(t, "answers", strings.Fields(output), []string{"False", "500", "True", "0", "False"})
}

func TestVisibleDevicesFollowOrdinalsAndUUIDs(t *testing.T) {
	n := start(t, simgpu.Config{Models: "p4,h100,t4"})
	cards := n.Cards()
	p4, h100, t4 := cards[0].UUID, cards[1].UUID, cards[2].UUID
	for variable, want := range map[string][]string{
		"UNSET=1":                                      {h100, t4, p4},
		"CUDA_DEVICE_ORDER=PCI_BUS_ID":                 {p4, h100, t4},
		"CUDA_VISIBLE_DEVICES=2,0":                     {p4, h100},
		"CUDA_VISIBLE_DEVICES=1,7,0":                   {t4},
		"CUDA_VISIBLE_DEVICES=" + t4 + "," + h100[:12]: {t4, h100},
	} {
		equal(t, variable, startProbe(t, n, variable).UUIDs(), want)
	}
	n = start(t, simgpu.Config{Models: "t4,t4", Shuffled: true})
	cards = n.Cards()
	equal(t, "shuffled", startProbe(t, n).UUIDs(), []string{cards[1].UUID, cards[0].UUID})
}

func TestADeadProcessKeepsItsMemoryForTheDelay(t *testing.T) {
	n := start(t, simgpu.Config{Models: "t4"})
	for _, delay := range []time.Duration{20 * time.Millisecond, time.Hour} {
		n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = delay })
		lab.Await(t, "an empty card", func() bool { return n.Cards()[0].Used == 0 })
		p := startProbe(t, n).Context(0)
		p.Alloc(8 * GiB)
		p.Stop(syscall.SIGKILL)
	}
	startProbe(t, n).Context(0).Refused(8 * GiB)
	if dead := n.Cards()[0].Processes[0]; !dead.Dead || dead.Memory != 8*GiB+104*MiB {
		t.Errorf("the dead process is %+v", dead)
	}
}

func TestANewDelayLeavesEarlierDeathsAlone(t *testing.T) {
	n := start(t, simgpu.Config{Models: "t4", Instant: true})
	for range 10 {
		p := startProbe(t, n).Context(0)
		// The node is locked during a change, so it has yet to notice this death at the next one.
		n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = 0; p.Stop(syscall.SIGKILL) })
		n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = time.Hour })
		if used := n.Cards()[0].Used; used != 0 {
			t.Fatalf("a process that died with no delay set still holds %d bytes", used)
		}
	}
}

func TestWhatOneProcessFreesAnotherCanTake(t *testing.T) {
	n := start(t, simgpu.Config{Models: "t4", Instant: true})
	a, b := startProbe(t, n).Context(0), startProbe(t, n).Context(0)
	a.Free(a.Alloc(10 * GiB))
	b.Fill()
	a.Refused(1)
	card := n.Cards()[0]
	equal(t, "used", card.Used, card.Total-card.Reserved)
}
