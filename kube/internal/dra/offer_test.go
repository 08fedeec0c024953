package dra

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func byDRA() config.Config {
	return config.Config{Kubernetes: config.Kubernetes{Offer: config.OfferDRA}}
}

func card(index int) client.GPUStatus {
	return client.GPUStatus{Index: index, UUID: fmt.Sprint("GPU-", index), Healthy: true, Usable: 16 * share.GiB, Free: 16 * share.GiB}
}

func migCard(index int) client.GPUStatus {
	g := card(index)
	g.Usable = 24 * share.GiB
	g.MIG = &client.MIGStatus{Enabled: true, Profiles: []client.Profile{
		{Name: "4g.24gb", Memory: 24 * share.GiB, Compute: 100, Size: 4, Starts: []int{0}},
		{Name: "1g.6gb", Memory: 6 * share.GiB, Compute: 25, Size: 1, Starts: []int{0, 1, 2, 3}},
		{Name: "2g.12gb", Memory: 12 * share.GiB, Compute: 50, Size: 2, Starts: []int{0, 2}},
	}}
	return g
}

func TestSchedulerNeverSeesMoreRoomThanTheLedgerHas(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		g := card(0)
		var shares []client.ShareStatus
		var claimed share.GPU
		for range random.IntN(5) {
			part := share.GPU{UUID: g.UUID, Cap: share.Bytes(1+random.IntN(4096)) * share.MiB, Compute: share.Percent(random.IntN(25))}
			kind := []share.Kind{share.KindClaim, share.KindContainer}[random.IntN(2)]
			if kind == share.KindClaim {
				claimed.Cap, claimed.Compute = claimed.Cap+part.Cap, claimed.Compute+part.Compute
			}
			g.Booked, g.Compute = g.Booked+part.Cap, g.Compute+part.Compute
			shares = append(shares, client.ShareStatus{Share: share.Share{Owner: share.Owner{Kind: kind}, GPUs: []share.GPU{part}}})
		}
		g.Others = share.Bytes(random.IntN(2) * random.IntN(int(g.Usable)))
		g.Free = max(g.Usable-g.Booked-g.Others, 0)

		var bytes share.Bytes
		if device, ok := cardDevice(g, shares, byDRA()); ok {
			m, c := device.Capacity[memory].Value, device.Capacity[compute].Value
			bytes = share.Bytes(m.Value())
			if room := share.Percent(c.Value()) - claimed.Compute; room != 100-g.Compute {
				t.Fatalf("the scheduler sees %v of the time free on %+v", room, g)
			}
		}
		if room := bytes - claimed.Cap; room > g.Free || g.Others == 0 && room != g.Free || room < g.Free-outsiderStep {
			t.Fatalf("the scheduler sees %v free on %+v", room, g)
		}
	}
}

func TestConfigBoundsAClaimAndGivesItsDefault(t *testing.T) {
	settings := byDRA()
	describe := func() string {
		device, _ := cardDevice(card(0), nil, settings)
		m, c := device.Capacity[memory].RequestPolicy, device.Capacity[compute].RequestPolicy
		return fmt.Sprint(m.Default, m.ValidRange.Max, c.Default, c.ValidRange.Max)
	}
	if got, want := describe(), "16Gi 16Gi 0 100"; got != want {
		t.Errorf("with no config: %s, want %s", got, want)
	}
	settings.Max = share.Request{Memory: share.Memory{Percent: 50}, Compute: 40}
	settings.Defaults = share.Request{Memory: share.Memory{Bytes: 2*share.GiB + 1}, Compute: 10}
	if got, want := describe(), "2Gi 8Gi 0 40"; got != want {
		t.Errorf("with [max] and [defaults]: %s, want %s", got, want)
	}
}

func TestOnlyPartitionsThatCanBeMadeAreOffered(t *testing.T) {
	const all = "1g-6gb-3 1g-6gb-2 1g-6gb-1 1g-6gb-0 2g-12gb-2 2g-12gb-0 4g-24gb-0"
	const upperHalf = "1g-6gb-3 1g-6gb-2 2g-12gb-2"
	shares := []client.ShareStatus{
		{Share: share.Share{ID: "claim", Owner: share.Owner{Kind: share.KindClaim}}},
		{Share: share.Share{ID: "docker", Owner: share.Owner{Kind: share.KindContainer}}},
	}
	for name, test := range map[string]struct {
		lower client.PartitionStatus
		max   share.Request
		want  string
	}{
		"a claim's, which the scheduler counts": {lower: client.PartitionStatus{Share: "claim", Busy: true}, want: all},
		"an orphan":                             {want: all},
		"another tenant's":                      {lower: client.PartitionStatus{Share: "docker"}, want: upperHalf},
		"foreign and busy":                      {lower: client.PartitionStatus{Foreign: true, Busy: true}, want: upperHalf},
		"foreign and idle":                      {lower: client.PartitionStatus{Foreign: true}, want: upperHalf + " 2g-12gb-0"},
		"foreign and a claim's":                 {lower: client.PartitionStatus{Foreign: true, Busy: true, Share: "claim"}, want: upperHalf + " 2g-12gb-0"},
		"max.memory":                            {max: share.Request{Memory: share.Memory{Percent: 50}}, want: strings.TrimSuffix(all, " 4g-24gb-0")},
		"max.compute":                           {max: share.Request{Compute: 20}},
	} {
		g, settings := migCard(0), byDRA()
		test.lower.Profile, test.lower.Size, settings.Max = "2g.12gb", 2, test.max
		g.MIG.Partitions = []client.PartitionStatus{test.lower}
		var names []string
		for _, device := range partitionsOf(g, shares, settings).partitions {
			names = append(names, strings.TrimPrefix(device.Name, "gpu-0-"))
		}
		if got := strings.Join(names, " "); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

func TestSlicesSuitTheClustersVersion(t *testing.T) {
	o := offerOf(client.Status{GPUs: []client.GPUStatus{card(0), card(1), migCard(2)}}, byDRA())
	// Each slice is given as its sets of counters, and its devices.
	for minor, want := range map[uint]string{34: "0+5 1+10", 35: "0+5 1+0 0+10", 36: "0+2 1+0 0+7"} {
		var got []string
		for _, slice := range o.slices(minor) {
			got = append(got, fmt.Sprint(len(slice.SharedCounters), "+", len(slice.Devices)))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("for 1.%d the slices are %v, want %s", minor, got, want)
		}
	}
}
