package simgpu_test

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func byPID(processes []nvml.ProcessInfo, result nvml.Return) map[int]uint64 {
	memory := map[int]uint64{}
	for _, p := range must(processes, result) {
		memory[int(p.Pid)] = p.UsedGpuMemory
	}
	return memory
}

func TestNVMLListsProcessesWithoutTheirManagedMemory(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "t4"}, func(n *simgpu.Node, library nvml.Interface) {
		device := must(library.DeviceGetHandleByIndex(0))
		p := startProbe(t, n, "SIMGPU_LISTS=compute,graphics").Context(0)
		p.Alloc(GiB)
		p.Must("managed %d", 2*GiB)
		_, err := n.Hold(0, 1, 10*MiB, simgpu.MPS)
		lab.Check(t, err)

		want := map[int]uint64{p.PID(): GiB + 104*MiB}
		n.Tune(func(k *simgpu.Knobs) { k.Cards[0].ListGrowth = 3 })
		equal(t, "compute", byPID(device.GetComputeRunningProcesses()), want)
		equal(t, "graphics", byPID(device.GetGraphicsRunningProcesses()), want)
		equal(t, "MPS", byPID(device.GetMPSComputeRunningProcesses()), map[int]uint64{1: 10 * MiB})
		equal(t, "managed", n.Cards()[0].Process(p.PID()).Managed, 2*GiB)
		equal(t, "used", must(device.GetMemoryInfo_v2()).Used, GiB+114*MiB)
		equal(t, "used with the driver's own", must(device.GetMemoryInfo()).Used, GiB+(114+448)*MiB)

		n.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoDeviceMemory, k.Cards[0].NoProcessMemory = true, true })
		equal(t, "unknown", byPID(device.GetComputeRunningProcesses())[p.PID()], math.MaxUint64)
		equal(t, "device memory", resultOf(device.GetMemoryInfo()), nvml.ERROR_NOT_SUPPORTED)
	})
}

func TestAListCanOutgrowTheSizeThatItAskedFor(t *testing.T) {
	n := start(t, simgpu.Config{Models: "t4"})
	n.Tune(func(k *simgpu.Knobs) { k.Cards[0].ListGrowth = 2 })
	startProbe(t, n).Context(0)
	const script = `
import ctypes
nvml, card, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), ctypes.c_uint()
nvml.nvmlInit_v2(), nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card))
for _ in range(3):
    print(nvml.nvmlDeviceGetComputeRunningProcesses_v3(card, ctypes.byref(count), ctypes.create_string_buffer(99)), count.value)`
	output := lab.Output(t, command(n, lab.Python(t), "-c", script))
	equal(t, "results and counts", strings.Join(strings.Fields(output), " "), "7 1 7 3 0 1")
}

func TestADeadProcessIsListedUnlessHidden(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "t4"}, func(n *simgpu.Node, library nvml.Interface) {
		listed, hidden := startProbe(t, n).Context(0), startProbe(t, n).Context(0)
		want := map[int]uint64{listed.PID(): 104 * MiB}
		for _, p := range []*probe.Probe{listed, hidden} {
			n.Tune(func(k *simgpu.Knobs) { k.ReturnDelay, k.HideDead = time.Hour, p == hidden })
			p.Close()
			equal(t, "used", n.Cards()[0].Used, 2*104*MiB)
		}
		equal(t, "processes", byPID(must(library.DeviceGetHandleByIndex(0)).GetComputeRunningProcesses()), want)
	})
}

func TestThousandsOfProcessesShareACard(t *testing.T) {
	lab.Slow(t)
	lab.Headers(t, "13") // to skip here, and not out of sight
	withNVML(t, simgpu.Config{Models: "t4", Instant: true}, func(n *simgpu.Node, library nvml.Interface) {
		const count = 2100
		n.Tune(func(k *simgpu.Knobs) { k.SetContextCost(0); k.ReturnDelay = 0 })
		cmd := command(n, buildScenarios(t), "peer_holds_a_block_until_its_input_ends", fmt.Sprint(count))
		input, err := cmd.StdinPipe()
		lab.Check(t, err)
		crowd := lab.Start(t, cmd)
		device := must(library.DeviceGetHandleByIndex(0))
		lab.Await(t, "all to allocate", func() bool { return must(device.GetMemoryInfo_v2()).Used == count*2*MiB })
		equal(t, "listed", len(byPID(device.GetComputeRunningProcesses())), count)
		lab.Check(t, input.Close())
		equal(t, "status", crowd.Wait(), 0)
		lab.Await(t, "all to go", func() bool { return len(n.Cards()[0].Processes) == 0 })
	})
}

func TestALostOrHungCardLeavesTheOthersAlone(t *testing.T) {
	withNVML(t, simgpu.Config{Models: "t4,t4"}, func(n *simgpu.Node, library nvml.Interface) {
		sick, well := must(library.DeviceGetHandleByIndex(0)), must(library.DeviceGetHandleByIndex(1))
		n.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Hung })
		answer := make(chan nvml.Return, 1)
		go func() { answer <- resultOf(sick.GetMemoryInfo()) }()
		must(well.GetMemoryInfo())
		select {
		case result := <-answer:
			t.Fatalf("a hung card answered %v", result)
		case <-time.After(50 * time.Millisecond):
		}
		n.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Lost })
		equal(t, "the blocked call", <-answer, nvml.ERROR_GPU_IS_LOST)
		equal(t, "CUDA's cards", startProbe(t, n).UUIDs(), []string{must(well.GetUUID())})
	})
}

func TestUtilizationShowsWhoIsBusy(t *testing.T) {
	lab.Headers(t, "13") // to skip here, and not out of sight
	withNVML(t, simgpu.Config{Models: "t4"}, func(n *simgpu.Node, library nvml.Interface) {
		n.Tune(func(k *simgpu.Knobs) { k.SamplePeriod = 50 * time.Millisecond })
		device := must(library.DeviceGetHandleByIndex(0))
		equal(t, "an idle card", resultOf(device.GetProcessUtilization(0)), nvml.ERROR_NOT_FOUND)
		program := buildScenarios(t)
		_, first := compute(t, n, program, time.Hour, 1)
		_, second := compute(t, n, program, time.Hour, 1)
		lab.Await(t, "each to show about half", func() bool {
			samples, _ := device.GetProcessUtilization(0)
			half := map[int]bool{}
			for _, s := range samples {
				half[int(s.Pid)] = s.SmUtil > 40 && s.SmUtil < 60
			}
			return half[first] && half[second] && must(device.GetUtilizationRates()).Gpu > 90
		})
	})
}

func TestTheDriverHoldsACgroupToItsLimit(t *testing.T) {
	lab.NeedSandbox(t)
	withNVML(t, simgpu.Config{Models: "t4", CgroupLimits: true}, func(n *simgpu.Node, library nvml.Interface) {
		parent := "/sys/fs/cgroup/unified/limited"
		if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
			parent = "/sys/fs/cgroup/limited"
		}
		lab.Check(t, os.MkdirAll(parent+"/inner", 0o755))
		inside, outside := startProbe(t, n), startProbe(t, n).Context(0)
		lab.Check(t, os.WriteFile(parent+"/inner/cgroup.procs", fmt.Append(nil, inside.PID()), 0))
		inside.Context(0).Free(inside.Alloc(4 * GiB))

		device := must(library.DeviceGetHandleByIndex(0))
		equal(t, "no limit", resultOf(device.GetMemoryLimits_v1(parent)), nvml.ERROR_NOT_FOUND)
		equal(t, "no cgroup", device.SetMemoryLimits_v1("/tmp", 0, GiB), nvml.ERROR_OPERATING_SYSTEM)
		equal(t, "set", device.SetMemoryLimits_v1(parent, 0, GiB), nvml.SUCCESS)
		inside.Refused(GiB)
		equal(t, "free", inside.Fill(), GiB-104*MiB)
		inside.Refused(1)
		outside.Alloc(2 * GiB)
		equal(t, "used", must(device.GetMemoryLimits_v1(parent)).CurrentUsed, GiB)
	})
}

func TestAnUpgradeChangesTheFilesUnderRunningProcesses(t *testing.T) {
	n := start(t, simgpu.Config{Models: "rtx2080ti", NvidiaSMI: lab.NvidiaSMI(t)})
	before := startProbe(t, n).Context(0)
	lab.Check(t, n.UpgradeDriver("600.10.01"))
	before.Alloc(GiB)
	files, err := filepath.Glob(n.LibraryDir() + "/libcuda.so.*.*")
	lab.Check(t, err)
	equal(t, "files", files, []string{n.LibraryDir() + "/libcuda.so.600.10.01"})

	smi := exec.Command(n.Root()+"/usr/bin/nvidia-smi", "--format=csv,noheader",
		"--query-gpu=driver_version,memory.total,memory.used")
	smi.Env = []string{"LD_LIBRARY_PATH=" + n.LibraryDir()}
	equal(t, "nvidia-smi", strings.TrimSpace(lab.Output(t, smi)), "600.10.01, 11264 MiB, 1180 MiB")
}
