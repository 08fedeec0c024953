package watchdog

import (
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/share"
)

func TestOnlyAnOverrunThatNoCallCouldRefuseIsTolerated(t *testing.T) {
	const limit, MiB = 2 * share.GiB, share.MiB
	rising := func(count int) (steps []usage) {
		for i := range share.Bytes(count) {
			steps = append(steps, usage{limit, limit + (i+1)*MiB, 0})
		}
		return steps
	}
	for name, c := range map[string]struct {
		steps []usage
		apart time.Duration
		neighbours
		kill bool
	}{
		"within its cap, beside a short neighbour": {steps: []usage{{limit, limit, limit}}, neighbours: neighbours{short: true}},
		"at the end of the allowance":              {steps: []usage{{limit, limit + allowance, 0}}},
		"past the allowance":                       {steps: []usage{{limit, limit + allowance + 1, 0}}, kill: true},
		"in a neighbour's room":                    {steps: rising(1), neighbours: neighbours{short: true}, kill: true},
		"on a card that it was not granted":        {steps: []usage{{0, MiB, 0}}, kill: true},
		"by a process without the library":         {steps: []usage{{limit, limit, MiB}, {limit, limit + MiB, 2 * MiB}}, kill: true},
		"beside a still process without it":        {steps: []usage{{limit, limit, MiB}, {limit, limit + MiB, MiB}}},
		"in one burst of loading":                  {steps: rising(100), apart: period},
		"growing steadily":                         {steps: rising(maxRises), apart: time.Second, kill: true},
		"loading a kernel now and then":            {steps: rising(100), apart: 10 * time.Second},
		"in what may be pinned host memory":        {steps: []usage{{limit, 9 * limit, 0}}, neighbours: neighbours{hostMemory: true}},
	} {
		var o overrun
		for i, u := range c.steps {
			o.observe(u, epoch.Add(time.Duration(i)*c.apart))
		}
		if kill, why := o.judge(c.steps[len(c.steps)-1], c.neighbours); kill != c.kill {
			t.Errorf("%s: kill is %v (%q)", name, kill, why)
		}
	}
}
