package simgpu_test

import (
	"os"
	"os/exec"
	"reflect"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	MiB = simgpu.MiB
	GiB = 1024 * MiB
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

func start(t testing.TB, config simgpu.Config) *simgpu.Node {
	t.Helper()
	config.LibDir = lab.Built(t, "simgpu")
	n, err := simgpu.Start(config)
	lab.Check(t, err)
	t.Cleanup(func() { lab.Check(t, n.Close()) })
	return n
}

func command(n *simgpu.Node, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append(os.Environ(), n.Env()...)
	return cmd
}

func startProbe(t *testing.T, n *simgpu.Node, env ...string) *probe.Probe {
	t.Helper()
	cmd := command(n, lab.Built(t, "test/probe"))
	cmd.Env = append(cmd.Env, env...)
	return probe.Start(t, cmd)
}

// withNVML runs the test in a process of its own, since a process can load only one node's NVML.
func withNVML(t *testing.T, config simgpu.Config, test func(*simgpu.Node, nvml.Interface)) {
	t.Helper()
	const marker = "SIMGPU_TEST_ALONE"
	if os.Getenv(marker) == "" {
		cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.timeout=2m")
		cmd.Env = append(os.Environ(), marker+"=1")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v:\n%s", err, output)
		}
		return
	}
	n := start(t, config)
	library := nvml.New(nvml.WithLibraryPath(n.LibraryDir() + "/libnvidia-ml.so.1"))
	equal(t, "nvmlInit", library.Init(), nvml.SUCCESS)
	test(n, library)
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}

// must unwraps what NVML returned. It panics, so that it can take a call as its only argument.
func must[T any](value T, result nvml.Return) T {
	if result != nvml.SUCCESS {
		panic(result)
	}
	return value
}

func resultOf[T any](_ T, result nvml.Return) nvml.Return { return result }
