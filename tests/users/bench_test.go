package users

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func report(b *testing.B, name string, times []time.Duration) {
	slices.Sort(times)
	b.ReportMetric(times[len(times)/2].Seconds()*1000, name+"-p50-ms")
	b.ReportMetric(times[len(times)*99/100].Seconds()*1000, name+"-p99-ms")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkGrant times grants on a second card, as their caller sees them. Each comes last in the order of the queue.
func BenchmarkGrant(b *testing.B) {
	s := startServer(b, "t4,t4", "")
	s.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	s.submit("alice", "holder", "memory=12Gi devices=0")
	daemon := client.New(s.StateDir())
	for b.Loop() {
		for _, waiting := range []int{0, 1000} {
			fill(b, s, waiting, "8Gi")
			times := make([]time.Duration, 1000)
			for i := range times {
				time.Sleep(10 * time.Millisecond)
				start := time.Now()
				grant, err := daemon.Grant(b.Context(), client.Ask{
					Owner:   share.Owner{Kind: share.KindContainer, ID: fmt.Sprint(i)},
					Request: share.Request{Memory: share.Memory{Bytes: GiB}, Priority: share.PriorityLow},
				})
				times[i] = time.Since(start)
				lab.Check(b, err)
				lab.Check(b, daemon.Release(b.Context(), grant.Share.ID))
			}
			report(b, fmt.Sprint(waiting, "-waiting"), times)
		}
	}
}

// BenchmarkHandover times from when the driver has a tenant's memory back until the next one's command answers.
func BenchmarkHandover(b *testing.B) {
	s := startServer(b, "t4", "")
	s.Sim.Tune((*simgpu.Knobs).SetRealCosts)
	const keys = "memory=12Gi wait=forever priority=high"
	holder := probe.Start(b, s.exec("root", keys))
	fill(b, s, 1000, "8Gi")
	for b.Loop() {
		times := make([]time.Duration, 200)
		for i := range times {
			holder.Context(0).Alloc(8 * GiB)
			next := probe.Launch(b, s.exec("root", keys))
			lab.Await(b, "it to wait", func() bool { return next.Stderr() != "" })
			go holder.Close()
			for s.Sim.Cards()[0].Used > 0 {
				time.Sleep(time.Millisecond)
			}
			start := time.Now()
			next.Must("pid")
			times[i], holder = time.Since(start), next
		}
		report(b, "handover", times)
	}
}
