package lab

import "os"

// The real drivers and runtimes that can be fetched, by major version.
var (
	Drivers  = []string{"535", "575", "595"}
	Runtimes = []string{"11", "12", "13"}
)

const debianLib = "usr/lib/x86_64-linux-gnu"

// RealDriver returns the folder that holds a real libcuda.so.1. That of 535 also holds
// libnvidia-ml.so.1.
func RealDriver(t TB, version string) string {
	t.Helper()
	if version == "535" {
		return Tool(t, "driver-535", debianLib, "nvidia/current")
	}
	return Tool(t, "driver-"+version, "cuda-compat")
}

// NvidiaSMI returns NVIDIA's own nvidia-smi, of driver 535.
func NvidiaSMI(t TB) string {
	t.Helper()
	return Tool(t, "driver-535", "usr/lib/nvidia/current/nvidia-smi")
}

// Headers returns the folder that holds cuda.h and nvml.h of CUDA 12 or 13.
func Headers(t TB, version string) string {
	t.Helper()
	return Tool(t, "cuda-"+version, "targets/x86_64-linux/include")
}

// SharedRuntime returns a real libcudart.so.
func SharedRuntime(t TB, version string) string {
	t.Helper()
	if version == "11" {
		return Tool(t, "cuda-11", debianLib, "libcudart.so.11.0")
	}
	return Tool(t, "cuda-"+version, "targets/x86_64-linux/lib/libcudart.so."+version)
}

// StaticRuntime returns a real libcudart_static.a.
func StaticRuntime(t TB, version string) string {
	t.Helper()
	if version == "11" {
		return Tool(t, "cuda-11-static", debianLib, "libcudart_static.a")
	}
	return Tool(t, "cuda-"+version, "targets/x86_64-linux/lib/libcudart_static.a")
}

// Python returns an interpreter that has cuda-bindings, numba and nvidia-ml-py.
func Python(t TB) string {
	t.Helper()
	return Tool(t, "python", "bin/python")
}

// Frameworks returns an environment with PyTorch and llama.cpp, on the simulator's CUDA runtime.
// Fetching that takes 4 GB, so the test is left to `make test-frameworks`.
func Frameworks(t TB) string {
	t.Helper()
	if os.Getenv("LAB_FRAMEWORKS") != "true" {
		t.Skipf("left to `make test-frameworks`")
	}
	return Tool(t, "pytorch")
}

// OldSysroot returns a root folder with glibc 2.17, to link against or to run in.
func OldSysroot(t TB) string {
	t.Helper()
	return Tool(t, "glibc-2.17", "x86_64-conda-linux-gnu/sysroot")
}
