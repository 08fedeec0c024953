package mig_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxa100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/dgxh100"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock/server"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/mig/instances"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func nothingTaken(share.Partition) bool { return false }

// best gives the place that the product would choose for a request.
func best(l *mig.Layout, memory share.Memory, compute share.Percent) (mig.Option, bool) {
	options := slices.DeleteFunc(l.Options(nothingTaken), func(o mig.Option) bool { return !l.Covers(o.Profile, memory, compute) })
	if len(options) == 0 {
		return mig.Option{}, false
	}
	return slices.MinFunc(options, mig.Compare), true
}

func TestPlannerOnNVMLsOwnMocks(t *testing.T) {
	for _, c := range []struct {
		device *server.Device
		want   string
	}{
		{dgxa100.NewDevice(0), "1g.5gb 1g.10gb 2g.10gb 3g.20gb 3g.20gb 4g.20gb 7g.40gb"},
		{dgxh100.NewDevice(0), "1g.10gb 1g.10gb 2g.20gb 3g.40gb 3g.40gb 4g.40gb 7g.80gb"},
	} {
		device := c.device
		device.GetMaxMigDeviceCountFunc = func() (int, nvml.Return) { return 0, nvml.SUCCESS } // the mocks have no such handles
		read := func() *mig.Layout {
			l, err := instances.Read(device, share.Bytes(device.MemoryInfo.Total), nil)
			if err != nil {
				t.Fatal(err)
			}
			return l
		}
		if _, ret := device.SetMigMode(nvml.DEVICE_MIG_ENABLE); ret != nvml.SUCCESS {
			t.Fatal(ret)
		}

		small := share.Memory{Bytes: share.GiB}
		var got []string
		for _, r := range []share.Request{
			{Memory: small},
			{Memory: share.Memory{Bytes: 8 * share.GiB}},
			{Memory: small, Compute: 15},
			{Memory: small, Compute: 30},
			{Memory: share.Memory{Percent: 50}},
			{Memory: small, Compute: 50},
			{Memory: share.Memory{Percent: 100}},
		} {
			option, _ := best(read(), r.Memory, r.Compute)
			got = append(got, option.Profile.Name)
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("the profiles are %v, want %s", got, c.want)
		}

		for option, ok := best(read(), small, 0); ok; option, ok = best(read(), small, 0) {
			if _, err := instances.Create(device, option.Profile, option.Start); err == nil || !strings.Contains(err.Error(), "no UUID") {
				t.Fatalf("making %+v: %v; want it to get as far as the UUID", option, err)
			}
		}
		full := read()
		for i, instance := range full.Instances {
			if instance.Start != i {
				t.Errorf("partition %d starts at slice %d", i, instance.Start)
			}
			if err := instances.Destroy(device, instance); err != nil {
				t.Error(err)
			}
		}
		if left := read().Instances; len(full.Instances) != 7 || len(left) != 0 {
			t.Errorf("%d small partitions fitted, and %d were left", len(full.Instances), len(left))
		}
	}
}

func a100() *mig.Layout {
	l := &mig.Layout{Enabled: true}
	for _, p := range []struct {
		slices, size int
		starts       []int
	}{{1, 1, []int{0, 1, 2, 3, 4, 5, 6}}, {1, 2, []int{0, 2, 4, 6}}, {2, 2, []int{0, 2, 4}}, {3, 4, []int{0, 4}}, {4, 4, []int{0}}, {7, 8, []int{0}}} {
		l.Profiles = append(l.Profiles, mig.Profile{Count: len(p.starts), Profile: client.Profile{
			Name: fmt.Sprintf("%dg.%dgb", p.slices, 5*p.size), Memory: share.Bytes(5*p.size) * share.GiB,
			Compute: share.Percent(p.slices) * 100 / 7, Size: p.size, Starts: p.starts,
		}})
	}
	return l
}

type job struct {
	profile       mig.Profile
	arrive, leave float64
}

// jobs gives arrivals that would keep that part of an A100's slices busy, were none refused.
func jobs(seed uint64, count int, load float64) []job {
	random, profiles := rand.New(rand.NewPCG(seed, 7)), a100().Profiles
	mix := []int{0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 5}
	meanSize := 0.0
	for _, i := range mix {
		meanSize += float64(profiles[i].Size) / float64(len(mix))
	}
	list, now := make([]job, count), 0.0
	for i := range list {
		now += random.ExpFloat64() * meanSize / (8 * load)
		list[i] = job{profiles[mix[random.IntN(len(mix))]], now, now + random.ExpFloat64()}
	}
	return list
}

// card gives, for each slice, one more than the index of the job that has it.
type card [8]int

// chooser gives the places to try for a job, of the free ones.
type chooser func(c card, list []job, next job, free []int) []int

func firstFit(_ card, _ []job, _ job, free []int) []int  { return free[:1] }
func hindsight(_ card, _ []job, _ job, free []int) []int { return free }

func planner(c card, list []job, next job, _ []int) []int {
	l := a100()
	for slice, holder := range c {
		if holder != 0 && slices.Index(c[:], holder) == slice {
			l.Instances = append(l.Instances, mig.Instance{Profile: list[holder-1].profile, Start: slice})
		}
	}
	options := slices.DeleteFunc(l.Options(nothingTaken), func(o mig.Option) bool { return o.Profile.Name != next.profile.Name })
	return []int{slices.MinFunc(options, mig.Compare).Start}
}

// accepted gives the most jobs that can be accepted, when each that fits must
// be, at one of the places that choose offers.
func accepted(list []job, choose chooser) (most int) {
	reached := map[card]int{{}: 0}
	for i, next := range list {
		after := map[card]int{}
		for c, count := range reached {
			for slice, holder := range c {
				if holder != 0 && list[holder-1].leave <= next.arrive {
					c[slice] = 0
				}
			}
			free := slices.DeleteFunc(slices.Clone(next.profile.Starts), func(start int) bool {
				return slices.Max(c[start:start+next.profile.Size]) != 0
			})
			if len(free) == 0 {
				after[c] = max(after[c], count)
				continue
			}
			for _, start := range choose(c, list, next, free) {
				with := c
				copy(with[start:], slices.Repeat([]int{i + 1}, next.profile.Size))
				after[with] = max(after[with], count+1)
				most = max(most, count+1)
			}
		}
		reached = after
	}
	return most
}

func sum(seeds, count int, load float64, choose chooser) (total float64) {
	for seed := range uint64(seeds) {
		total += float64(accepted(jobs(seed, count, load), choose))
	}
	return total
}

func TestPlacementBeatsFirstFitAndComesNearHindsight(t *testing.T) {
	for load, least := range map[float64]float64{0.5: 0.95, 1: 0.92} {
		if ours, first := sum(20, 200, load, planner), sum(20, 200, load, firstFit); ours < first {
			t.Errorf("at load %v we accept %v, and first fit %v", load, ours, first)
		}
		if ours, ideal := sum(200, 20, load, planner), sum(200, 20, load, hindsight); ours < least*ideal {
			t.Errorf("at load %v we accept %v, and hindsight %v", load, ours, ideal)
		}
	}
}

// BenchmarkPlacement gives the percentage of requests that each way of placing accepts.
func BenchmarkPlacement(b *testing.B) {
	const seeds, count = 1000, 20
	for _, load := range []float64{0.5, 1} {
		b.Run(fmt.Sprint("load=", load), func(b *testing.B) {
			for b.Loop() {
				ours, first, ideal := sum(seeds, count, load, planner), sum(seeds, count, load, firstFit), sum(seeds, count, load, hindsight)
				b.ReportMetric(100*ours/(seeds*count), "ours-%")
				b.ReportMetric(100*first/(seeds*count), "first-fit-%")
				b.ReportMetric(100*ideal/(seeds*count), "hindsight-%")
				b.ReportMetric(100*ours/ideal, "%-of-hindsight")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
