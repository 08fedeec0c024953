package simgpu_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// container runs the probe under plain runc, with nothing but nvcdi's edits for the devices.
func container(t *testing.T, n *simgpu.Node, library nvml.Interface, c lab.Container, edit func(*specs.Spec), uuids ...string) *probe.Probe {
	t.Helper()
	quiet := &logrus.Logger{Level: logrus.PanicLevel}
	toolkit, err := nvcdi.New(nvcdi.WithLogger(quiet), nvcdi.WithMode(nvcdi.ModeNvml), nvcdi.WithNvmlLib(library),
		nvcdi.WithDriverRoot(n.Root()), nvcdi.WithDevRoot(n.Root()),
		nvcdi.WithNVIDIACDIHookPath(lab.Built(t, "libexec/gpu-shared/nvidia-cdi-hook")))
	lab.Check(t, err)
	edits, err := toolkit.GetCommonEdits()
	lab.Check(t, err)
	devices, err := toolkit.GetDeviceSpecsByID(uuids...)
	lab.Check(t, err)
	for _, d := range devices {
		edits.Append(&cdi.ContainerEdits{ContainerEdits: &d.ContainerEdits})
	}
	runc := lab.RealNode(t).Runc()
	c.Args = []string{lab.ProbePath}
	bundle := runc.Bundle(c).Edit(func(spec *specs.Spec) {
		lab.Check(t, edits.Apply(spec))
		edit(spec)
	})
	return probe.Start(t, runc.Plain("run", "--bundle", bundle.Dir, bundle.Name))
}

func TestAContainerSeesOnlyTheCardsThatItMayOpen(t *testing.T) {
	lab.NeedSandbox(t)
	lab.OldSysroot(t) // to skip here, and not out of sight
	withNVML(t, simgpu.Config{Models: "t4,t4,t4", Shuffled: true}, func(n *simgpu.Node, library nvml.Interface) {
		cards := n.Cards()
		denied := cards[1]
		p := container(t, n, library, lab.Container{Image: lab.OldImage(t), ReadOnly: true}, func(spec *specs.Spec) {
			spec.Process.User.UID = 1000
			rules := &spec.Linux.Resources.Devices
			*rules = slices.DeleteFunc(*rules, func(rule specs.LinuxDeviceCgroup) bool {
				return rule.Minor != nil && *rule.Minor == int64(denied.Minor)
			})
		}, cards[0].UUID, denied.UUID)

		equal(t, "CUDA's cards", p.UUIDs(), []string{cards[0].UUID})
		for i, want := range []syscall.Errno{syscall.ENXIO, syscall.EPERM, syscall.ENOENT} {
			_, err := p.Do("open /dev/nvidia%d", cards[i].Minor)
			equal(t, "opening a node", err, error(probe.Code(want)))
		}
		p.Context(0).Alloc(GiB)
		equal(t, "NVML inside", p.NVML(0).Free, p.MemInfo().Free)
		listed := byPID(must(library.DeviceGetHandleByIndex(0)).GetComputeRunningProcesses())
		equal(t, "processes", len(listed), 1)
		for pid, memory := range listed {
			equal(t, "memory", memory, GiB+104*MiB)
			status := lab.ReadFile(t, fmt.Sprintf("/proc/%d/status", pid))
			equal(t, "it is the container's first process", strings.Contains(status, fmt.Sprintf("NSpid:\t%d\t1\n", pid)), true)
		}
	})
}

func TestAContainerSeesOnlyItsOwnPartition(t *testing.T) {
	lab.NeedSandbox(t)
	withNVML(t, simgpu.Config{Models: "t4,a100+mig", Shuffled: true}, func(n *simgpu.Node, library nvml.Interface) {
		lab.Check(t, n.MountProc())
		_, err := n.Partition(1, "3g.20gb", 0)
		lab.Check(t, err)
		own, err := n.Partition(1, "1g.5gb", 6)
		lab.Check(t, err)
		p := container(t, n, library, lab.Container{}, func(*specs.Spec) {}, own)
		equal(t, "total", p.Context(0).MemInfo().Total, 4864*MiB)
		equal(t, "its instance", n.Cards()[1].Processes[0].Instance, 13)
	})
}

func TestPidsAreThoseOfTheCallersNamespace(t *testing.T) {
	lab.NeedRoot(t)
	n := start(t, simgpu.Config{Models: "t4"})
	startProbe(t, n).Context(0)
	const script = `
import ctypes, pynvml
cuda = ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
pynvml.nvmlInit()
print([p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))])`
	cmd := command(n, lab.Python(t), "-c", script)
	own := []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWPID | syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: own, GidMappings: own,
	}
	equal(t, "pids", strings.TrimSpace(lab.Output(t, cmd)), "[1]")
}
