package partition

import (
	"fmt"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// A card has room for two halves or one whole. Its first half is ours, in one state or another.
func TestWhatIsOfferedBesideAPartitionOfOurs(t *testing.T) {
	half := mig.Profile{Profile: client.Profile{Name: "half", Size: 4, Starts: []int{0, 4}}, Count: 2}
	whole := mig.Profile{Profile: client.Profile{Name: "whole", Size: 8, Starts: []int{0}}, Count: 1}
	ours := mig.Instance{Profile: half, UUID: "MIG-ours"}
	const other, all = "[{half 4 }]", "[{half 0 } {half 4 } {whole 0 }]"
	for name, c := range map[string]struct {
		made      made
		holder    client.State
		now, soon string
	}{
		"being made":                  {made{creating: true}, client.StatePreparing, other, other},
		"being made for nobody":       {made{creating: true}, "", other, other},
		"in use":                      {made{}, client.StateRunning, other, other},
		"draining":                    {made{}, client.StateDraining, other, all},
		"passing to the same owner":   {made{}, "", "[{half 0 MIG-ours} {half 4 }]", all},
		"being destroyed":             {made{orphaned: time.Now().Add(time.Hour)}, "", other, all},
		"that the driver holds on to": {made{orphaned: time.Now().Add(-time.Hour)}, "", other, other},
	} {
		c.made.Made = ledger.Made{GPU: "GPU-a", Partition: ours.Partition()}
		layout := mig.Layout{Profiles: []mig.Profile{half, whole}}
		if !c.made.creating {
			layout.Instances = []mig.Instance{ours}
		}
		tenants := tenant.NewSet()
		if c.holder != "" {
			tenants = tenants.With(&tenant.Tenant{State: c.holder, Record: ledger.Record{Share: share.Share{GPUs: []share.GPU{{UUID: "GPU-a", Partition: ours.Partition()}}}}})
		}
		p := &Partitions{made: []*made{&c.made}}
		for soon, want := range map[bool]string{false: c.now, true: c.soon} {
			var got []share.Partition
			taken, leaving := p.places("GPU-a", tenants, soon)
			for _, option := range options(layout, taken, leaving) {
				got = append(got, option.Partition())
			}
			if fmt.Sprint(got) != want {
				t.Errorf("beside one %s, soon=%v offers %v, want %s", name, soon, got, want)
			}
		}
	}
}
