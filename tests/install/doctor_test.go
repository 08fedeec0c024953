package install

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// doctorReport is what doctor --json prints.
type doctorReport struct {
	OK       bool
	Findings []finding
}

type finding struct{ Check, Result, Detail, Fix string }

// examine runs a command of doctor --json, and checks that its status agrees with its report.
func examine(t *testing.T, cmd *exec.Cmd) (report doctorReport) {
	t.Helper()
	p := lab.Start(t, cmd)
	status := p.Wait()
	lab.Check(t, json.Unmarshal([]byte(p.Stdout()), &report))
	failed := slices.ContainsFunc(report.Findings, func(f finding) bool { return f.Result == "fail" })
	if report.OK == failed || failed != (status == 1) {
		t.Errorf("the status is %d for\n%s", status, p.Stdout())
	}
	return report
}

// soundNode has a daemon, and a Docker and a containerd that are set up.
func soundNode(t *testing.T) *lab.Node {
	t.Helper()
	forgetSetUp(t)
	node := lab.NewNode(t, "t4,a100")
	node.UseTools("docker-26")
	node.StartDaemon()
	put(t, containerdConfig, customised(2, criV2))
	lab.Output(t, node.CLI("setup", "docker"))
	lab.Output(t, node.CLI("setup", "containerd"))
	return node
}

const containerdConfig = "/etc/containerd/config.toml"

func replaceIn(t *testing.T, path, old, replacement string) {
	t.Helper()
	text := lab.ReadFile(t, path)
	lab.CheckHas(t, text, old)
	put(t, path, strings.Replace(text, old, replacement, 1))
}

// hold puts a process of that name on a card, with no share.
func hold(t *testing.T, node *lab.Node, name string, size uint64) {
	t.Helper()
	program := filepath.Join(lab.TempDir(t), name)
	lab.Check(t, os.Symlink(lab.Built(t, "test/probe"), program))
	release, err := node.Sim.Hold(0, probe.Start(t, node.Command(program)).PID(), size, simgpu.Graphics)
	lab.Check(t, err)
	t.Cleanup(release)
}

func TestDoctorPassesASoundNodeAndAllocatesUnderACap(t *testing.T) {
	lab.Slow(t)
	node := soundNode(t)
	report := examine(t, node.CLI("doctor", "--json"))
	for check := range strings.FieldsSeq("config files kernel driver daemon cards mig docker containerd allocation") {
		i := slices.IndexFunc(report.Findings, func(f finding) bool { return f.Check == check })
		if i < 0 || report.Findings[i].Result != "ok" {
			t.Errorf("%s did not pass in %+v", check, report.Findings)
		}
	}
	lab.CheckHas(t, lab.Output(t, node.CLI("doctor")), "CUDA gave 2Mi and refused 1Gi more")
	node.AwaitEmpty()
}

func TestDoctorNamesEachFaultAndItsFix(t *testing.T) {
	lab.Slow(t)
	type plant func(t *testing.T, node *lab.Node, doctor *exec.Cmd)
	// via runs the doctor after a shell's command, in a mount namespace of its own.
	via := func(script string) plant {
		return func(_ *testing.T, node *lab.Node, doctor *exec.Cmd) {
			*doctor = *node.Command("unshare", append([]string{"--mount", "sh", "-c", script + ` && exec "$@"`, "sh"}, doctor.Args...)...)
		}
	}
	tune := func(change func(*simgpu.Knobs)) plant {
		return func(_ *testing.T, node *lab.Node, _ *exec.Cmd) { node.Sim.Tune(change) }
	}
	edit := func(path, old, replacement string) plant {
		return func(t *testing.T, _ *lab.Node, _ *exec.Cmd) { replaceIn(t, path, old, replacement) }
	}
	const warn, fail = "warn", "fail"
	for name, c := range map[string]struct {
		check       string
		result      string
		detail, fix string
		plant       plant
	}{
		"a slip in the config": {"config", fail, `"placment"`, "remove it", func(_ *testing.T, node *lab.Node, _ *exec.Cmd) {
			node.Configure(`placment = "pack"`)
		}},
		"an empty library": {"files", fail, "container/libcuda.so.1", "install", via("mount --bind /dev/null /run/lab/build/libexec/gpu-shared/container/libcuda.so.1")},
		"no cgroups":       {"kernel", fail, "cgroup", "mount", via("umount --lazy /sys/fs/cgroup")},
		"no driver": {"driver", fail, "libnvidia-ml.so.1", "install NVIDIA's driver", func(t *testing.T, _ *lab.Node, doctor *exec.Cmd) {
			doctor.Env = append(doctor.Env, "GPU_SHARED_DRIVER_ROOT="+lab.TempDir(t))
		}},
		"no UVM node": {"driver", fail, "nvidia-uvm", "nvidia-modprobe", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			lab.Check(t, os.Remove(node.Sim.Root()+"/dev/nvidia-uvm"))
			if _, err := exec.LookPath("nvidia-modprobe"); err == nil {
				t.Skip("this machine's own driver would make it")
			}
		}},
		"no daemon": {"daemon", fail, "no daemon", "systemctl start", func(_ *testing.T, node *lab.Node, _ *exec.Cmd) { node.StopDaemon() }},
		"a daemon that waits for the driver": {"daemon", fail, "grants no share yet", "load NVIDIA's driver", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			node.StopDaemon()
			lab.Start(t, node.CLI("--driver-root", lab.TempDir(t), "daemon"))
			lab.Await(t, "status to explain the wait", func() bool {
				said, _ := node.CLI("status").CombinedOutput() // it fails
				return strings.Contains(string(said), "as soon as NVIDIA's driver is loaded")
			})
		}},
		"a confined daemon":    {"daemon", fail, "mount namespace", "PrivateTmp", via("true")},
		"a lost card":          {"cards", fail, "GPU 1", "dmesg", tune(func(k *simgpu.Knobs) { k.Cards[1].Health = simgpu.Lost })},
		"a context that fails": {"allocation", fail, "cuDevicePrimaryCtxRetain", "CUDA", tune(func(k *simgpu.Knobs) { k.SetContextCost(99 * GiB) })},
		"an upgraded driver": {"daemon", warn, "600.10.01", "systemctl restart", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			lab.Check(t, node.Sim.UpgradeDriver("600.10.01"))
		}},
		"a desktop":                 {"cards", warn, "Xorg", `reserve = "2Gi"`, func(t *testing.T, node *lab.Node, _ *exec.Cmd) { hold(t, node, "Xorg", 600<<20) }},
		"a card that needs a reset": {"cards", fail, "reset", "--gpu-reset", tune(func(k *simgpu.Knobs) { k.Cards[0].NeedsReset = true })},
		"no samples": {"cards", warn, "gets no samples", "nvidia-smi", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoProcessMemory = true })
			hold(t, node, "python", GiB)
		}},
		"an exclusive card": {"cards", warn, "EXCLUSIVE_PROCESS", "-i 0 -c DEFAULT", tune(func(k *simgpu.Knobs) { k.Cards[0].ComputeMode = simgpu.ExclusiveProcess })},
		"unlisted memory": {"cards", warn, "3Gi", "fuser", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			release, err := node.Sim.Hold(0, os.Getpid(), 3*GiB, simgpu.Unlisted)
			lab.Check(t, err)
			t.Cleanup(release)
			lab.Await(t, "it to be counted", func() bool { return node.Status().GPUs[0].Unlisted > 0 })
		}},
		"an edited config": {"daemon", warn, "older config", "systemctl restart", func(_ *testing.T, node *lab.Node, _ *exec.Cmd) {
			node.Configure(`reserve = "1Gi"`)
		}},
		"a request in a label": {"labels", warn, `"web"`, "GPU_SHARED_MEMORY", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			docker := startStockDocker(t, node, "26")
			archive, image := lab.NewImage(t).Archive()
			lab.Output(t, docker.command("load", "--input", archive))
			lab.Output(t, docker.command("create", "--name=web", "--label=gpu-shared.io/memory=4Gi", image, lab.ProbePath))
		}},
		"MIG pending": {"mig", warn, "waits for a reset", "--gpu-reset -i 1", func(_ *testing.T, node *lab.Node, _ *exec.Cmd) {
			_ = node.CLI("mig", "enable", "1").Run() // it reports the same
		}},
		"no engine set up": {"docker", fail, "does not know", "gpu-shared setup docker", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			lab.Output(t, node.CLI("setup", "--undo"))
		}},
		"a moved wrapper":      {"docker", fail, "/gone/", "gpu-shared setup docker", edit(daemonJSON, "/bin/", "/gone/")},
		"a broken daemon.json": {"docker", fail, "line 2", "correct it", edit(daemonJSON, "{\n", "{\n,")},
		"Docker not reloaded": {"docker", fail, "has not read", "systemctl reload docker", func(t *testing.T, node *lab.Node, _ *exec.Cmd) {
			text := lab.ReadFile(t, daemonJSON)
			put(t, daemonJSON, "{}")
			startStockDocker(t, node, "26")
			put(t, daemonJSON, text)
		}},
		"no annotations":       {"containerd", fail, "pod_annotations", "gpu-shared setup containerd", edit(containerdConfig, "pod_annotations = ['gpu-shared.io/*', ", "pod_annotations = [")},
		"other cgroup drivers": {"containerd", fail, "SystemdCgroup", "gpu-shared setup containerd", edit(containerdConfig, "SystemdCgroup = true", "SystemdCgroup = false")},
	} {
		t.Run(name, func(t *testing.T) {
			node := soundNode(t)
			cmd := node.CLI("doctor", "--json")
			c.plant(t, node, cmd)
			report := examine(t, cmd)
			if !slices.ContainsFunc(report.Findings, func(f finding) bool {
				return f.Check == c.check && f.Result == c.result && strings.Contains(f.Detail, c.detail) && strings.Contains(f.Fix, c.fix)
			}) {
				t.Errorf("no %s of %s has %q and the fix %q in %+v", c.result, c.check, c.detail, c.fix, report.Findings)
			}
			if last := report.Findings[len(report.Findings)-1]; name == "no daemon" && last.Result != "ok" {
				t.Errorf("the trial did not run without the daemon: %+v", last)
			}
			if c.check == "containerd" {
				lab.Output(t, node.CLI("setup", "containerd"))
				if report := examine(t, node.CLI("doctor", "--json")); !report.OK {
					t.Errorf("its fix did not mend it: %+v", report.Findings)
				}
			}
		})
	}
}
