// Package gpu_test checks, on the simulator, the bundle that is meant for a real card.
package gpu_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const archive = "gpu-shared-checks.tar.gz"

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

type result struct {
	Name, Status, Output    string
	Reasons, Notes, Answers []string
	Baseline                *result
}

// A bundle is the archive, unpacked far from the checkout.
type bundle struct {
	t    *testing.T
	dir  string
	tune func(*simgpu.Knobs)
	// cgroupLimits gives the driver its own limits for cgroups, and driver another version.
	cgroupLimits bool
	driver       string
	vulkan       string // the tool
	// python runs the checks, with these variables.
	python string
	env    []string
}

func unpack(t *testing.T) bundle {
	t.Helper()
	dir := filepath.Join(lab.TempDir(t), "some where")
	lab.Check(t, os.Mkdir(dir, 0o755))
	lab.Output(t, exec.Command("tar", "-xzf", lab.Built(t, archive), "-C", dir, "--strip-components=1"))
	return bundle{t: t, dir: dir, tune: func(*simgpu.Knobs) {}, python: lab.Python(t)}
}

// command runs the bundle with no program on PATH.
func (b bundle) command(args ...string) *exec.Cmd {
	cmd := exec.Command(b.python, append([]string{filepath.Join(b.dir, "run.py")}, args...)...)
	cmd.Dir = lab.TempDir(b.t)
	cmd.Env = append([]string{"PATH=" + cmd.Dir}, b.env...)
	return cmd
}

// run runs checks on a simulated card, and sees that the last line, the exit status and the
// report tell the same story.
func (b bundle) run(args ...string) (results map[string]result, output string) {
	t := b.t
	t.Helper()
	node, err := simgpu.Start(simgpu.Config{Models: "h100", LibDir: lab.Built(t, "simgpu"), NvidiaSMI: lab.NvidiaSMI(t), CgroupLimits: b.cgroupLimits, Vulkan: b.vulkan})
	lab.Check(t, err)
	defer node.Close()
	node.Tune(b.tune)
	if b.driver != "" {
		lab.Check(t, node.UpgradeDriver(b.driver))
	}
	cmd := b.command(append([]string{"--json", "report.json"}, args...)...)
	cmd.Env = append(cmd.Env, node.Env()...)
	text, err := cmd.CombinedOutput()
	output = string(text)
	t.Logf("%s(%v)", output, err)

	var report struct{ Checks []result }
	lab.Check(t, json.Unmarshal([]byte(lab.ReadFile(t, filepath.Join(cmd.Dir, "report.json"))), &report))
	results = map[string]result{}
	counts := map[string]int{}
	for _, check := range report.Checks {
		results[check.Name] = check
		counts[check.Status]++
	}
	last := fmt.Sprintf("\n%d passed, %d failed, %d skipped\n", counts["passed"], counts["failed"], counts["skipped"])
	if !strings.HasSuffix(output, last) {
		t.Errorf("the output does not end in %q", last)
	}
	if got, want := cmd.ProcessState.ExitCode(), min(counts["failed"], 1); got != want {
		t.Errorf("exit status %d, want %d", got, want)
	}
	return results, output
}

// add puts a file of testdata among the checks.
func (b bundle) add(name string) {
	b.t.Helper()
	lab.WriteFile(b.t, filepath.Join(b.dir, "checks", name), lab.ReadFile(b.t, filepath.Join("testdata", name)), 0o644)
}

func (r result) want(t *testing.T, status, reason string) {
	t.Helper()
	if r.Status != status || !strings.Contains(strings.Join(r.Reasons, "\n"), reason) {
		t.Errorf("%s: %s %q, want %s with %q", r.Name, r.Status, r.Reasons, status, reason)
	}
}

func TestBundleIsUnder60MiB(t *testing.T) {
	info, err := os.Stat(lab.Built(t, archive))
	lab.Check(t, err)
	if info.Size() >= 60<<20 {
		t.Errorf("the bundle has %d bytes", info.Size())
	}
}

func TestChecksThatNeedNoFrameworkPassOnTheSimulator(t *testing.T) {
	lab.Slow(t)
	t.Parallel()
	maySkip := []string{
		"stand_in.pytorch", "routes.newer_locations",
		// The simulator's managed memory takes nothing from a card.
		"borrowing.managed_pages",
		// On a loaded machine these cannot tell a wait for the card from one for the CPU.
		"card.event_timestamps", "card.turn",
		// The simulator's streams never overlap.
		"driver.legacy_stream", "compute.stream_order",
	}
	for _, groups := range []string{
		"stand_in reports watchdog contexts processes", "routes stacks", "card driver",
		"daemon.reads_the_card daemon.room_after_a_death daemon.unlisted_memory borrowing.driver_api borrowing.managed_pages parking.driver_api parking.watching compute.green_context compute.stream_order",
	} {
		t.Run(groups, func(t *testing.T) {
			t.Parallel()
			b := unpack(t)
			b.tune = func(k *simgpu.Knobs) {
				k.SetRealCosts()
				k.ForksKeepMemory = true
			}
			results, _ := b.run(strings.Fields(groups)...)
			for name, result := range results {
				if result.Status != "skipped" || !slices.Contains(maySkip, name) {
					result.want(t, "passed", "")
				}
			}
		})
	}
}

func TestVulkanChecksPassOnTheSimulatorAndFailWithoutTheLayer(t *testing.T) {
	t.Parallel()
	b := unpack(t)
	b.vulkan = lab.Tool(t, "vulkan")
	b.env = []string{"LD_PRELOAD=" + b.vulkan + "/lib/libvulkan.so.1"}
	results, _ := b.run("vulkan")
	results["vulkan.driver"].want(t, "passed", "")
	results["vulkan.cap"].want(t, "passed", "")
	b.env = append(b.env, "DISABLE_VK_LAYER_GPUSHARED=1")
	results, _ = b.run("vulkan.cap")
	results["vulkan.cap"].want(t, "failed", "not the share")
}

func TestChecksPassOnUnusualCardsThatWeSupport(t *testing.T) {
	t.Parallel()
	for checks, tune := range map[string]func(*simgpu.Knobs){
		"driver.compute_mode daemon.reads_the_card": func(k *simgpu.Knobs) { k.Cards[0].ComputeMode = simgpu.ExclusiveProcess },
		"driver.recovery_action":                    func(k *simgpu.Knobs) { k.Cards[0].NoRecoveryField = true },
		"driver.pinned_memory watchdog.pinned_memory": func(k *simgpu.Knobs) {
			k.Cards[0].NoDeviceMemory, k.Cards[0].PinnedCounts = true, true
		},
	} {
		t.Run(checks, func(t *testing.T) {
			t.Parallel()
			b := unpack(t)
			b.tune = tune
			results, _ := b.run(strings.Fields(checks)...)
			for name := range strings.FieldsSeq(checks) {
				results[name].want(t, "passed", "")
			}
		})
	}
}

func TestCgroupLimitIsCheckedWhereTheDriverHasOne(t *testing.T) {
	t.Parallel()
	lab.NeedSandbox(t)
	b := unpack(t)
	b.cgroupLimits = true
	results, _ := b.run("daemon.cgroup_limit")
	results["daemon.cgroup_limit"].want(t, "passed", "")
}

func TestChecksFailOnACardThatBreaksOurAssumptions(t *testing.T) {
	t.Parallel()
	b := unpack(t)
	b.tune = func(k *simgpu.Knobs) {
		k.UsedTime, k.Turn = time.Millisecond, 40*time.Millisecond
		k.Cards[0].PinnedCounts = true
	}
	reasons := map[string]string{
		"card.nvml_total":      "saves the watchdog too little",
		"card.turn":            "keeps the card from other contexts",
		"driver.pinned_memory": "the watchdog would kill",
	}
	results, _ := b.run(slices.Collect(maps.Keys(reasons))...)
	for name, reason := range reasons {
		results[name].want(t, "failed", reason)
	}
	b.driver = "535.54.03" // whose records would spoil the other checks
	results, _ = b.run("driver.record_size")
	results["driver.record_size"].want(t, "failed", "records of 32 bytes")
}

func TestChecksRunWhereNVMLHasNoFiguresByProcess(t *testing.T) {
	t.Parallel()
	b := unpack(t)
	b.tune = func(k *simgpu.Knobs) {
		k.Cards[0].NoProcessMemory = true
		k.ReturnDelay = 0
	}
	results, _ := b.run("stand_in.driver", "routes.virtual", "watchdog.full_share", "watchdog.overrun")
	for _, name := range []string{"stand_in.driver", "routes.virtual", "watchdog.full_share"} {
		results[name].want(t, "passed", "")
	}
	results["watchdog.overrun"].want(t, "skipped", "figures by process")
}

func TestChecksFailWhenNothingIsCapped(t *testing.T) {
	t.Parallel()
	b := unpack(t)
	const capsNothing = `#!/bin/sh
[ "$1" = version ] && exit
while [ "$1" != -- ]; do shift; done
shift
exec "$@"
`
	lab.WriteFile(t, filepath.Join(b.dir, "bin/gpu-shared"), capsNothing, 0o755)
	results, _ := b.run("stand_in.driver", "contexts.too_large", "compute.ceiling", "stacks.launch", "stacks.heap_limit")
	results["stacks.launch"].want(t, "failed", "were let past the cap")
	results["stacks.heap_limit"].want(t, "failed", "was granted")
	results["compute.ceiling"].want(t, "failed", "a compute-limit of 30% gave")
	results["stand_in.driver"].want(t, "failed", "not the cap")
	results["contexts.too_large"].want(t, "failed", "CUDA_SUCCESS")
}

func TestMissingFrameworksAreReportedAsNotRun(t *testing.T) {
	t.Parallel()
	results, _ := unpack(t).run("pytorch", "frameworks", "step_time")
	for name, module := range map[string]string{
		"pytorch.compiled": "torch", "pytorch.nccl": "torch", "step_time.pytorch": "torch",
		"frameworks.with_jax": "jax", "frameworks.with_cupy": "cupy",
	} {
		results[name].want(t, "skipped", "not run: "+module+" is not installed")
	}
}

func TestEachKindOfFailureIsReportedAndRepeatedWithoutUs(t *testing.T) {
	t.Parallel()
	b := unpack(t)
	b.add("broken.py")
	results, output := b.run("broken")
	for name, want := range map[string]struct{ reason, baseline string }{
		"broken.only_under_a_cap": {"cuMemAlloc_v2 returned 2", "passed"},
		"broken.wrong":            {"first\nsecond", "failed"},
		"broken.crashes":          {"signal 11", "failed"},
		"broken.leaves_early":     {"status 0 before its last step", "failed"},
	} {
		results[name].want(t, "failed", want.reason)
		if baseline := results[name].Baseline; baseline == nil || baseline.Status != want.baseline {
			t.Errorf("%s without gpu-shared: %+v, want %s", name, baseline, want.baseline)
		}
	}
	results["broken.sound"].want(t, "passed", "")
	for _, shown := range []string{"noted before the crash", "in crashes", "[without gpu-shared: passed]"} {
		if !strings.Contains(output, shown) {
			t.Errorf("the output lacks %q", shown)
		}
	}
}

func TestHungCheckIsStoppedWithItsChildren(t *testing.T) {
	t.Parallel()
	b := unpack(t)
	b.add("hung.py")
	results, _ := b.run("hung")
	hung := results["hung.forever"]
	hung.want(t, "failed", "still running after 6 s")
	if !strings.Contains(hung.Output, "in forever") || len(hung.Notes) != 1 {
		t.Fatalf("no stack, or no child's pid: %+v", hung)
	}
	pid, err := strconv.Atoi(hung.Notes[0])
	lab.Check(t, err)
	lab.Await(t, "the check's child to end", func() bool {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return len(line) == 0
	})
}

func TestEachRunFitsNineMinutesAndParkingIsLastAndAlone(t *testing.T) {
	t.Parallel()
	seconds := map[int]int{}
	for line := range strings.Lines(lab.Output(t, unpack(t).command("--list"))) {
		var run, kept int
		var name string
		_, err := fmt.Sscanf(line, "%d %d s %s", &run, &kept, &name)
		lab.Check(t, err)
		if seconds[run] += kept; strings.HasPrefix(name, "parking.") != (run == 3) {
			t.Errorf("%s is in run %d", name, run)
		}
	}
	// Some of a run goes on finding the card.
	if len(seconds) != 3 || slices.Max(slices.Collect(maps.Values(seconds))) > 9*60-15 {
		t.Errorf("the runs take %v seconds", seconds)
	}
	lab.Fails(t, unpack(t).command("--run", "1", "parking"), "run 1 has none")
}

func TestChecksThatGetNoTimeFail(t *testing.T) {
	t.Parallel()
	results, _ := unpack(t).run("--seconds", "0", "routes.plain")
	results["routes.plain"].want(t, "failed", "no time was left")
}

func TestNoCardIsAClearError(t *testing.T) {
	t.Parallel()
	cmd := unpack(t).command()
	cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES=-1") // this machine may have one
	output := lab.Fails(t, cmd, "no usable NVIDIA card", "nvidia-smi")
	if cmd.ProcessState.ExitCode() != 2 || strings.Contains(output, "Traceback") {
		t.Errorf("exit status %d:\n%s", cmd.ProcessState.ExitCode(), output)
	}
}

func TestUnknownCheckIsRefused(t *testing.T) {
	t.Parallel()
	lab.Fails(t, unpack(t).command("rotues"), "rotues", "--list")
}
