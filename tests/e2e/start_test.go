package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
)

// Every container on the node waits for these programs, and so for whatever their packages build as they load.
func TestWrapperAndHookBuildLittleAsTheyLoad(t *testing.T) {
	t.Parallel()
	for _, program := range []string{"gpu-shared-runtime", "gpu-shared-hook"} {
		cmd := exec.Command(lab.Built(t, "bin/"+program), "--no-such-flag")
		cmd.Env = []string{"GODEBUG=inittrace=1"}
		trace, _ := cmd.CombinedOutput()
		total := 0
		for _, match := range regexp.MustCompile(`(\d+) bytes,`).FindAllSubmatch(trace, -1) {
			size, _ := strconv.Atoi(string(match[1]))
			total += size
		}
		if total == 0 || total > 400_000 {
			t.Errorf("%s allocates %d bytes before main:\n%s", program, total, trace)
		}
	}
}

// BenchmarkContainerStart times `create` and `start`, as an engine calls them, through
// gpu-shared-runtime and through runc alone. The two take turns, so that they meet the same noise,
// and the figures are medians. With a request, runc alone is given NVIDIA's own CDI edits.
func BenchmarkContainerStart(b *testing.B) {
	node := lab.StartNode(b, "rtx2080ti")
	runc := node.Runc()
	nvidia := nvidiaCDIDevice(b, node, "0")

	timeStart := func(b *testing.B, runtime func(...string) *exec.Cmd, bundle *lab.Bundle) float64 {
		create, start := runtime("create", "--bundle", bundle.Dir, bundle.Name), runtime("start", bundle.Name)
		// The container inherits this, so it cannot be a pipe that is read to its end.
		create.Stderr, start.Stderr = os.Stderr, os.Stderr
		began := time.Now()
		lab.Check(b, create.Run())
		lab.Check(b, start.Run())
		took := time.Since(began)
		lab.Output(b, runtime("delete", "--force", bundle.Name))
		bundle.Remove()
		node.AwaitShares(0)
		return took.Seconds() * 1000
	}
	for _, name := range []string{"request", "no-request"} {
		b.Run(name, func(b *testing.B) {
			var ours, plain, added []float64
			for b.Loop() {
				container := lab.Container{Args: []string{"true"}}
				theirs := runc.Bundle(container)
				if name == "request" {
					theirs.Edit(nvidia)
					container.Request = memory("4Gi")
				}
				with, without := timeStart(b, runc.Command, runc.Bundle(container)), timeStart(b, runc.Plain, theirs)
				ours, plain, added = append(ours, with), append(plain, without), append(added, with-without)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(ours), "gpu-shared-ms")
			b.ReportMetric(median(plain), "runc-ms")
			b.ReportMetric(median(added), "added-ms")
			b.ReportMetric(median(ours)/median(plain), "x-runc")
		})
	}
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
