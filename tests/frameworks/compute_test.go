package frameworks

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// A step of the trainer that the card limits has this many kernels of 1 ms.
const limitedByPython, limitedByCard = 0, 40

type trainer struct {
	notebook
	pid int
}

func (r rig) trainer(keys string, longKernels int) trainer {
	r.t.Helper()
	n := r.notebook("memory=4Gi "+keys, native)
	n.Must("train(%d)", longKernels)
	return trainer{n, n.figures("pid")[0]}
}

// during gives each trainer's part of the card's time in percent, and its steps a second, while something is done.
func (r rig) during(do func(), trainers ...trainer) (parts, rates []float64) {
	read := func(sign float64) {
		for i, t := range trainers {
			rates[i] += sign * float64(t.figures("len(steps)")[0])
			parts[i] += sign * 100 * r.Sim.Cards()[0].Work[t.pid].GPUTime.Seconds()
		}
	}
	parts, rates = make([]float64, len(trainers)), make([]float64, len(trainers))
	began := time.Now()
	read(-1)
	do()
	read(+1)
	took := time.Since(began).Seconds()
	for i := range trainers {
		parts[i], rates[i] = parts[i]/took, rates[i]/took
	}
	return parts, rates
}

func pause(d time.Duration) func() {
	return func() { time.Sleep(d) }
}

// A busy machine can only take work from them, so this waits for a second in which both have theirs.
func TestTrainersLimitedByPythonAndByTheCardEachGetTheirGuarantee(t *testing.T) {
	r := newRig(t, "h100")
	light := r.trainer("compute=30%", limitedByPython)
	_, alone := r.during(pause(time.Second), light)
	heavy := r.trainer("compute=70%", limitedByCard)
	lab.Await(t, "both to get their guarantees", func() bool {
		parts, rates := r.during(pause(time.Second), light, heavy)
		return rates[0] > alone[0]/2 && parts[1] > 68
	})
}

// BenchmarkTwoTrainers gives the GPU time of each, and the speed of the one that Python limits over its speed alone.
func BenchmarkTwoTrainers(b *testing.B) {
	for _, keys := range [][2]string{{"", ""}, {"compute=50%", "compute=50%"}, {"compute=20%", "compute=80%"}, {"compute=80%", "compute=20%"}} {
		b.Run(keys[0]+"/"+keys[1], func(b *testing.B) {
			r := newRig(b, "h100")
			r.Sim.Tune((*simgpu.Knobs).SetRealCosts)
			light := r.trainer(keys[0], limitedByPython)
			alonePart, alone := r.during(pause(3*time.Second), light)
			heavy := r.trainer(keys[1], limitedByCard)
			time.Sleep(time.Second)
			parts, rates := r.during(pause(5*time.Second), light, heavy)
			b.ReportMetric(alonePart[0], "%-python-alone")
			b.ReportMetric(parts[0], "%-python")
			b.ReportMetric(rates[0]/alone[0], "x-python-alone")
			b.ReportMetric(parts[1], "%-card")
			b.ReportMetric(0, "ns/op")
		})
	}
}

// BenchmarkServiceBesideATrainer gives the p99 of 1,000 requests of high priority over that alone, and the trainer's GPU time.
func BenchmarkServiceBesideATrainer(b *testing.B) {
	for name, request := range map[string]string{"limited-by-card": "20, 1_000_000", "limited-by-python": "100, 0"} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, "h100")
			r.Sim.Tune((*simgpu.Knobs).SetRealCosts)
			service := r.notebook("memory=4Gi priority=high", native)
			var latencies []int
			serve := func() {
				latencies = nil
				for range 10 {
					latencies = append(latencies, service.figures(fmt.Sprintf("serve(100, %s)", request))...)
				}
				slices.Sort(latencies)
			}
			serve()
			alone := latencies
			parts, _ := r.during(serve, r.trainer("", limitedByCard))
			b.ReportMetric(float64(alone[500])/1e6, "p50-ms-alone")
			b.ReportMetric(float64(latencies[500])/float64(alone[500]), "x-p50-alone")
			b.ReportMetric(float64(latencies[990])/float64(alone[990]), "x-p99-alone")
			b.ReportMetric(parts[0], "%-trainer")
			b.ReportMetric(0, "ns/op")
		})
	}
}
