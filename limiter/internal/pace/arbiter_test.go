package pace

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func busy(guarantee, ceiling float64, kernel time.Duration) *modelTenant {
	return &modelTenant{terms: terms{guarantee: guarantee / 100, ceiling: ceiling / 100}, kernel: kernel}
}

func (t *modelTenant) times(processes int) *modelTenant {
	t.processes = processes
	return t
}

func (t *modelTenant) inBursts(kernels int, pause time.Duration) *modelTenant {
	t.burst, t.pause = kernels, pause
	return t
}

func (t *modelTenant) at(p priority) *modelTenant {
	t.priority = p
	return t
}

func expectParts(t *testing.T, got []float64, within float64, want ...float64) {
	t.Helper()
	for i := range want {
		if math.Abs(got[i]-want[i]) > within {
			t.Errorf("the tenants got %.1f, want %.1f within %v", got, want, within)
			return
		}
	}
}

func TestBusyTenantsGetWhatTheirTermsSay(t *testing.T) {
	const short, long = 100 * time.Microsecond, 20 * ms
	for _, c := range []struct {
		name    string
		tenants []*modelTenant
		want    []float64
	}{
		{"guarantees", []*modelTenant{busy(10, 0, ms), busy(20, 0, ms), busy(70, 0, ms)}, []float64{10, 20, 70}},
		{"what is unbooked goes by guarantee", []*modelTenant{busy(10, 0, ms), busy(30, 0, ms)}, []float64{25, 75}},
		{"the rest is split", []*modelTenant{busy(60, 0, ms), busy(0, 0, ms), busy(0, 0, long)}, []float64{60, 20, 20}},
		{"a small guarantee is no ceiling", []*modelTenant{busy(30, 0, ms), busy(0, 0, ms)}, []float64{50, 50}},
		{"a large guarantee", []*modelTenant{busy(70, 0, ms), busy(0, 0, ms)}, []float64{70, 30}},
		{"guarantees are floors", []*modelTenant{busy(60, 0, ms), busy(2, 0, ms), busy(0, 0, ms), busy(0, 0, ms)}, []float64{60, 13.3, 13.3, 13.3}},
		{"a ceiling beside none", []*modelTenant{busy(0, 30, ms), busy(0, 0, ms)}, []float64{30, 70}},
		{"high goes first", []*modelTenant{busy(0, 0, ms).at(high), busy(0, 0, ms), busy(0, 0, ms).at(low)}, []float64{98, 1, 1}},
		{"high leaves a guarantee", []*modelTenant{busy(0, 0, ms).at(high), busy(30, 0, ms).at(low)}, []float64{70, 30}},
		{"a ceiling binds high", []*modelTenant{busy(0, 40, ms).at(high), busy(0, 0, ms)}, []float64{40, 60}},
		{"two that are high", []*modelTenant{busy(70, 0, ms).at(high), busy(0, 0, ms).at(high), busy(0, 0, ms)}, []float64{70, 29, 1}},
		{"short and long kernels", []*modelTenant{busy(50, 0, short), busy(50, 0, long)}, []float64{50, 50}},
		{"one process and eight", []*modelTenant{busy(50, 0, ms), busy(50, 0, ms).times(8)}, []float64{50, 50}},
		{"a ceiling alone", []*modelTenant{busy(0, 10, long)}, []float64{10}},
		{"a high ceiling", []*modelTenant{busy(0, 90, ms)}, []float64{90}},
		{"a ceiling on eight processes", []*modelTenant{busy(0, 30, ms).times(8)}, []float64{30}},
		{"a ceiling on one that synchronises", []*modelTenant{busy(0, 30, 2*short).inBursts(1, short)}, []float64{30}},
		{"two ceilings", []*modelTenant{busy(0, 20, ms), busy(0, 40, ms)}, []float64{20, 40}},
		{"what a ceiling leaves is used", []*modelTenant{busy(20, 20, ms), busy(10, 0, ms)}, []float64{20, 80}},
	} {
		t.Run(c.name, func(t *testing.T) {
			m := newModel(1, c.tenants...)
			m.run(time.Second)
			expectParts(t, m.run(5*time.Second), 2, c.want...)
			for _, tenant := range c.tenants {
				if off := (tenant.charged - tenant.got).Abs(); off > m.now/50 {
					t.Errorf("a tenant got %v and was charged %v", tenant.got, tenant.charged)
				}
			}
		})
	}
}

func TestAnyGuaranteesHoldThoughThePacerIsLate(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		var tenants []*modelTenant
		var want []float64
		for left := 100; left > 0; {
			part := min(left, 5*(1+random.IntN(10)))
			left -= part
			kernel := []time.Duration{tick, ms, 5 * ms, 20 * ms}[random.IntN(4)]
			tenants, want = append(tenants, busy(float64(part), 0, kernel)), append(want, float64(part))
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m := newModel(seed, tenants...)
			m.delay = 4 * ms
			m.run(time.Second)
			expectParts(t, m.run(5*time.Second), 2, want...)
		})
	}
}

func TestTenantThatSynchronisesGetsEqualWork(t *testing.T) {
	m := newModel(1, busy(50, 0, 4*tick), busy(50, 0, 4*tick).inBursts(1, tick))
	m.run(time.Second)
	got := m.run(5 * time.Second)
	expectParts(t, []float64{100 * got[0] / (got[0] + got[1])}, 3, 50)
}

func TestLongKernelsAreFairInTheLongRun(t *testing.T) {
	m := newModel(1, busy(30, 0, 500*ms), busy(70, 0, 500*ms))
	expectParts(t, m.run(60*time.Second), 2, 30, 70)
}

func TestTenantWithNoGuaranteeDoesNotStarveOnAFullCard(t *testing.T) {
	m := newModel(1, busy(100, 0, ms), busy(0, 0, ms))
	m.run(time.Second)
	if got := m.run(10 * time.Second); got[0] < 98 || got[1] < 0.5 {
		t.Errorf("the tenants got %.1f", got)
	}
}

func TestCardGoesToTheNeighbourOfOneThatRestsOrStops(t *testing.T) {
	for name, leave := range map[string]func(*modelTenant){
		"rests": func(t *modelTenant) { t.resting = true },
		"stops": func(t *modelTenant) { t.frozen = true },
	} {
		t.Run(name, func(t *testing.T) {
			m := newModel(1, busy(5, 0, ms), busy(95, 0, ms))
			m.run(2 * time.Second)
			leave(m.tenants[1])
			m.run(100 * ms)
			expectParts(t, m.run(100*ms), 1, 100)
		})
	}
}

func TestGapsOfAFewMillisecondsAreFilled(t *testing.T) {
	m := newModel(1, busy(70, 0, 5*ms).inBursts(1, 5*ms), busy(30, 0, ms))
	m.run(time.Second)
	if got := m.run(2 * time.Second); got[0]+got[1] < 93 {
		t.Errorf("the tenants got only %.1f", got)
	}
}

func TestLightServiceIsNeverHeld(t *testing.T) {
	for _, guarantee := range []float64{10, 70} {
		m := newModel(1, busy(guarantee, 0, ms).inBursts(20, 400*ms), busy(100-guarantee, 0, ms))
		if got := m.run(5 * time.Second); m.tenants[0].held > 0 || got[0] < 4 {
			t.Errorf("at %v%% the service got %.1f and was held for %v", guarantee, got[0], m.tenants[0].held)
		}
	}
}

func TestLongRestEarnsOnlyTheCredit(t *testing.T) {
	m := newModel(1, busy(50, 0, ms), busy(50, 0, ms))
	m.tenants[0].resting = true
	m.run(10 * time.Second)
	m.tenants[0].resting = false
	m.run(maxCredit + 150*ms)
	expectParts(t, m.run(500*ms), 5, 50, 50)
}

func TestNewTermsTakeHoldWithinASecond(t *testing.T) {
	m := newModel(1, busy(30, 0, ms), busy(70, 0, ms))
	m.run(2 * time.Second)
	m.round.contenders[0].terms, m.round.contenders[1].terms = terms{guarantee: 0.9, ceiling: 0.6}, terms{guarantee: 0.1}
	m.run(time.Second)
	expectParts(t, m.run(2*time.Second), 2, 60, 40)
}

func TestNoReportStarvesANeighbour(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	claims := func(processes int, p pages.Progress) func(time.Duration) []pages.Progress {
		return func(now time.Duration) []pages.Progress {
			p.Beat++
			if p.Running {
				p.Busy = now / 1000
			}
			return slices.Repeat([]pages.Progress{p}, processes)
		}
	}
	for name, lie := range map[string]func(time.Duration) []pages.Progress{
		"waits for ever":       claims(1, pages.Progress{Waiting: true}),
		"runs and uses little": claims(1, pages.Progress{Running: true}),
		"runs a crowd":         claims(200, pages.Progress{Running: true, Waiting: true}),
		"is stuck":             claims(200, pages.Progress{Running: true, Waiting: true, Stuck: true}),
		"scribbles": func(time.Duration) []pages.Progress {
			reports := make([]pages.Progress, random.IntN(20))
			for i := range reports {
				bits := random.Uint64()
				reports[i] = pages.Progress{Busy: time.Duration(bits), Beat: uint32(bits), Starts: uint16(bits >> 8), Running: bits&1 != 0, Waiting: bits&2 != 0, Stuck: bits&4 != 0}
			}
			return reports
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newModel(1, busy(25, 0, ms), busy(25, 0, ms), &modelTenant{terms: terms{guarantee: 0.5}, lie: lie})
			m.run(time.Second)
			// The liar's turns may be twice as long as is fair, which leaves each a sixth.
			if got := m.run(10 * time.Second); min(got[0], got[1]) < 15 {
				t.Errorf("the honest tenants got %.1f", got[:2])
			}
		})
	}
}

func TestStuckTenantIsLetThroughItsCeilingNowAndThen(t *testing.T) {
	for _, stuck := range []bool{false, true} {
		r := round{contenders: []contender{{id: "a", terms: terms{ceiling: 0.1}, history: newcomer}}}
		var open time.Duration
		for now := time.Duration(0); now < 3*time.Second; now += ms {
			r.contenders[0].activity = activity{used: ms, running: 1, waiting: true, stuck: stuck}
			if r = arbitrate(r, ms); now > time.Second && !r.contenders[0].closed {
				open += ms
			}
		}
		if (open > 0) != stuck || open > 200*ms {
			t.Errorf("stuck %v: the gate was open for %v of 2s", stuck, open)
		}
	}
}

func TestArbitrateLeavesItsArgumentAlone(t *testing.T) {
	m := newModel(1, busy(30, 0, ms), busy(70, 50, ms))
	m.run(time.Second)
	before := slices.Clone(m.round.contenders)
	if first := arbitrate(m.round, ms); !reflect.DeepEqual(first, arbitrate(m.round, ms)) || !slices.Equal(before, m.round.contenders) {
		t.Error("the same round gave two results")
	}
}

func TestOnlyALastingGapRaisesAnEventAndOnlyOnce(t *testing.T) {
	var r record
	raised := func(periods int, seen, admitted share.Percent) (count int) {
		for range periods {
			var raise bool
			if r, raise = r.judge(seen, admitted); raise {
				count++
			}
		}
		return count
	}
	for i, c := range []struct {
		periods        int
		seen, admitted share.Percent
		want           int
	}{
		{100, 45, 30, 0},
		{2, 100, 0, 0},
		{1, 0, 0, 0},
		{100, 100, 30, 1},
		{5, 0, 0, 0},
		{10, 100, 30, 0},
		{auditReset, 30, 30, 0},
		{3, 100, 30, 1},
	} {
		if got := raised(c.periods, c.seen, c.admitted); got != c.want {
			t.Errorf("stretch %d raised %d events, want %d", i, got, c.want)
		}
	}
}
