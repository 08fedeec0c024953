package cards

import (
	"errors"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// A card of 100 has one share of 40.
func TestMemoryInUseIsNeverFree(t *testing.T) {
	type byShare = map[share.ID]share.Bytes
	for name, c := range map[string]struct {
		view      watchdog.View
		draining  bool
		now, soon share.Bytes
	}{
		"within its cap":           {view: watchdog.View{Allocated: byShare{"a": 30}, Returning: byShare{"a": 10}}, now: 60, soon: 60},
		"past its cap":             {view: watchdog.View{Allocated: byShare{"a": 45}, Returning: byShare{"a": 10}}, now: 45, soon: 55},
		"by the tenant's own word": {view: watchdog.View{Shares: map[share.ID]client.Use{"a": {Memory: 80}}}, now: 60, soon: 60},
		"draining":                 {view: watchdog.View{Returning: byShare{"a": 10}}, draining: true, now: 60, soon: 100},
		"of ended processes":       {view: watchdog.View{Returning: byShare{"": 5, "ended": 10}}, now: 45, soon: 60},
		"of outsiders":             {view: watchdog.View{Outsiders: []client.Process{{Memory: 5}}, Unlisted: 10}, now: 45, soon: 45},
		"where NVML is blind":      {view: watchdog.View{Blind: gpu.BlindError("no figures"), Used: 70}, now: 30, soon: 30},
		"in exclusive mode":        {view: watchdog.View{Exclusive: true}, draining: true, now: 0, soon: 100},
		"that needs a reset":       {view: watchdog.View{Withheld: errors.New("reset it")}},
	} {
		card := &Card{Watcher: &watchdog.Watcher{Card: &gpu.Card{UUID: "GPU-a"}, Usable: 100}, Total: 100}
		a := &tenant.Tenant{State: client.StateRunning, Record: ledger.Record{Share: share.Share{ID: "a", GPUs: []share.GPU{{UUID: "GPU-a", Cap: 40}}}}}
		if c.draining {
			a.State = client.StateDraining
		}
		if now, soon := new(card.Room(c.view, tenant.NewSet(a), false)).Free(), new(card.Room(c.view, tenant.NewSet(a), true)).Free(); now != c.now || soon != c.soon {
			t.Errorf("with memory %s, %d is free now and %d soon; want %d and %d", name, now, soon, c.now, c.soon)
		}
	}
}
