package simgpu_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func BenchmarkCUDACalls(b *testing.B) {
	program := buildScenarios(b, "-O2")
	for _, instant := range []bool{true, false} {
		b.Run(fmt.Sprint("instant=", instant), func(b *testing.B) {
			n := start(b, simgpu.Config{Models: "t4", Instant: instant})
			var output string
			for b.Loop() {
				output = lab.Output(b, command(n, program, "peer_measures_calls"))
			}
			for line := range strings.Lines(output) {
				var ns float64
				var name string
				_, err := fmt.Sscan(line, &ns, &name)
				lab.Check(b, err)
				b.ReportMetric(ns, "ns/"+name)
			}
		})
	}
}

// A process can load only one node's NVML, so this cannot run with -count.
func BenchmarkListing2000Processes(b *testing.B) {
	n := start(b, simgpu.Config{Models: "t4"})
	for pid := range 2000 {
		_, err := n.Hold(0, pid+1, MiB, simgpu.Compute)
		lab.Check(b, err)
	}
	library := nvml.New(nvml.WithLibraryPath(n.LibraryDir() + "/libnvidia-ml.so.1"))
	device := must(library.DeviceGetHandleByIndex(must(0, library.Init())))
	for b.Loop() {
		must(device.GetComputeRunningProcesses())
	}
}
