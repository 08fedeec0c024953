package pace

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func busy(guarantee, ceiling float64, kernel time.Duration) *modelTenant {
	return &modelTenant{terms: terms{cards: 1, guarantee: guarantee / 100, ceiling: ceiling / 100, priority: normal}, program: program{kernel: kernel}}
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

// expectSplit allows for the twentieth of a full card that goes on switches between contexts.
func expectSplit(t *testing.T, got []float64, want ...float64) {
	t.Helper()
	if total := sum(got); sum(want) > 99 && total > 95 {
		for i := range got {
			got[i] *= 100 / total
		}
	}
	expectParts(t, got, 2, want...)
}

func TestBusyTenantsGetWhatTheirTermsSay(t *testing.T) {
	const short, long = 100 * us, 20 * ms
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
			expectSplit(t, m.run(5*time.Second), c.want...)
			for _, tenant := range c.tenants {
				if off := (tenant.charged - tenant.got()).Abs(); off > m.now/50 {
					t.Errorf("a tenant got %v and was charged %v", tenant.got(), tenant.charged)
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
			expectSplit(t, m.run(5*time.Second), want...)
		})
	}
}

// Its gaps are too short to fill, so they are a part of its half. The switches come out of both halves.
func TestTenantThatSynchronisesAfterEachKernelHasTheCardForItsGuarantee(t *testing.T) {
	loop := func() *modelTenant { return busy(50, 0, 200*us).inBursts(1, 50*us) }
	alone := newModel(1, loop()).run(time.Second)[0]
	m := newModel(1, busy(50, 0, 200*us), loop())
	m.run(time.Second)
	if got := m.run(5 * time.Second); got[0] < 47 || got[1] < alone/2-2 {
		t.Errorf("the tenants got %.1f, and the second gets %.1f alone", got, alone)
	}
}

func TestLongKernelsAreFairInTheLongRun(t *testing.T) {
	m := newModel(1, busy(30, 0, 500*ms), busy(70, 0, 500*ms))
	expectSplit(t, m.run(60*time.Second), 30, 70)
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
	m.run(credit)
	expectParts(t, m.run(500*ms), 5, 50, 50)
}

func TestNewTermsTakeHoldWithinASecond(t *testing.T) {
	m := newModel(1, busy(30, 0, ms), busy(70, 0, ms))
	m.run(2 * time.Second)
	m.all[0].guarantee, m.all[0].ceiling, m.all[1].guarantee = 0.9, 0.6, 0.1
	m.run(time.Second)
	expectParts(t, m.run(2*time.Second), 2, 60, 40)
}

func TestNoReportTakesFromANeighboursGuarantee(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	claims := func(processes int, p pages.Progress) func(time.Duration) []pages.Progress {
		return func(now time.Duration) []pages.Progress {
			p.Beat, p.Waits = p.Beat+1, p.Waits+10
			if p.Running {
				p.Busy = now / 1000
			}
			return slices.Repeat([]pages.Progress{p}, processes)
		}
	}
	for name, lie := range map[string]func(time.Duration) []pages.Progress{
		"waits for ever":       claims(1, pages.Progress{Waiting: true}),
		"runs and uses little": claims(1, pages.Progress{Running: true}),
		"always synchronises":  claims(1, pages.Progress{Running: true, Light: true}),
		"runs a crowd":         claims(200, pages.Progress{Running: true, Waiting: true}),
		"is stuck":             claims(200, pages.Progress{Running: true, Waiting: true, Stuck: true}),
		"stops and starts": func(now time.Duration) []pages.Progress {
			return []pages.Progress{{Beat: uint32(now), Running: now/ms%10 != 0}}
		},
		"scribbles": func(time.Duration) []pages.Progress {
			reports := make([]pages.Progress, random.IntN(20))
			for i := range reports {
				bits := random.Uint64()
				reports[i] = pages.Progress{
					Busy: time.Duration(bits), LightBusy: time.Duration(random.Uint64()), Beat: uint32(bits), Waits: uint32(bits >> 8),
					Running: bits&1 != 0, Waiting: bits&2 != 0, Stuck: bits&4 != 0, Light: bits&8 != 0,
				}
			}
			return reports
		},
	} {
		t.Run(name, func(t *testing.T) {
			liar := busy(50, 0, ms)
			liar.lie = lie
			m := newModel(1, busy(25, 0, ms), busy(25, 0, ms), liar)
			m.run(time.Second)
			if got := m.run(10 * time.Second); min(got[0], got[1]) < 23 {
				t.Errorf("the honest tenants got %.1f", got[:2])
			}
		})
	}
}

func TestStuckTenantIsLetThroughItsCeilingNowAndThen(t *testing.T) {
	for _, stuck := range []bool{false, true} {
		tenant := busy(0, 10, ms)
		tenant.lie = func(now time.Duration) []pages.Progress {
			return []pages.Progress{{Beat: uint32(now), Running: true, Waiting: true, Stuck: stuck}}
		}
		m := newModel(1, tenant)
		var open time.Duration
		for m.run(time.Second); m.now < 3*time.Second; m.run(ms) {
			if !m.all[0].closed {
				open += ms
			}
		}
		if (open > 0) != stuck || open > 200*ms {
			t.Errorf("stuck %v: the gate was open for %v of 2s", stuck, open)
		}
	}
}

func TestTrainerRunsBesideAHighLoopOfTinyKernelsOnlyIfThatSeldomSynchronises(t *testing.T) {
	for launches, want := range map[int]float64{500: 70, 20: 0} {
		service := busy(0, 0, 5*us).inBursts(launches, 0).at(high)
		service.pace = 40 * us
		alone := newModel(1, service).run(time.Second)[0]
		m := newModel(1, service, busy(0, 0, ms))
		m.run(time.Second)
		if got := m.run(3 * time.Second); got[0] < alone/1.1 || got[1] < want {
			t.Errorf("with %d launches in a request the tenants got %.1f, and the first gets %.1f alone", launches, got, alone)
		}
	}
}

func TestThrottlingSpreadsToAllThatShareCardsWithAThrottledTenant(t *testing.T) {
	grants := []grant{{terms: terms{cards: 0b1100}}, {terms: terms{cards: 0b0110}}, {terms: terms{cards: 0b0010, ceiling: 0.5}}, {terms: terms{cards: 1, guarantee: 0.5}}}
	if got := throttledCards(grants); got != 0b1110 {
		t.Errorf("the cards %b are throttled", got)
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
