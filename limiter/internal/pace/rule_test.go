package pace

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

var seeds = flag.Uint64("seeds", 150, "how many random nodes the rule is tried on")

func pick[T any](random *rand.Rand, choices ...T) T {
	return choices[random.IntN(len(choices))]
}

func randomProgram(random *rand.Rand, cards cardSet) (p program) {
	p.kernel = pick(random, 5*us, 20*us, 200*us, ms, 5*ms, 20*ms)
	step := max(int(pick(random, 20*ms, 50*ms, 100*ms)/p.kernel), 1)
	switch random.IntN(6) {
	case 0: // limited by its launches
		p.kernel = pick(random, 5*us, 10*us, 20*us, 100*us)
		p.pace = p.kernel * time.Duration(pick(random, 3, 4, 8))
		step = int(50 * ms / p.pace)
		p.burst = pick(random, 0, step)
	case 1:
		p.burst, p.overlap = step, pick(random, 5*ms, 25*ms)
	case 2:
		p.burst, p.pause = step, pick(random, 5*ms, 25*ms, 100*ms)
	case 3:
		p.processes = pick(random, 2, 8)
	case 4:
		p.streams = 4
	}
	if cards&(cards-1) != 0 && p.processes == 0 {
		p.meetEvery = pick(random, 0, step, max(step/10, 1))
	}
	return p
}

func randomNode(random *rand.Rand) (tenants []*modelTenant) {
	layouts := [][]cardSet{{1}, {1, 1}, {1, 1}, {1, 1, 1}, {3}, {3, 3}, {3, 1}, {3, 1, 2}, {15, 15}}
	left := 100
	for _, cards := range pick(random, layouts...) {
		guarantee := min(pick(random, 0, 10, 30, 50, 70), left)
		left -= guarantee
		ceiling := pick(random, 0, 0, 0, max(guarantee, 30), 80, 99)
		t := busy(float64(guarantee), float64(ceiling), 0)
		t.cards, t.program = cards, randomProgram(random, cards)
		tenants = append(tenants, t)
	}
	return tenants
}

// outcome is what each tenant got in the 5 s after its first, in percent.
type outcome struct {
	// time is GPU time, and saved the part of that which its ceiling had let it save up before.
	work, time, saved []float64
}

func measured(seed uint64, free bool, tenants ...*modelTenant) (o outcome) {
	copies := make([]*modelTenant, len(tenants))
	for i, t := range tenants {
		copies[i] = &modelTenant{terms: t.terms, program: t.program}
	}
	m := newModel(seed, copies...)
	grants := make([]grant, len(m.all))
	for i, c := range m.all {
		grants[i].terms = c.terms
	}
	m.free, m.delay = free || throttledCards(grants) == 0, 200*us
	m.run(time.Second)
	for _, t := range copies {
		o.saved = append(o.saved, 100*max(t.contender.savings()-t.contender.parts[0].spent, 0).Seconds()/5)
		o.time = append(o.time, -100*t.occupied().Seconds()/5)
	}
	o.work = m.run(5 * time.Second)
	for i, t := range copies {
		o.time[i] += 100 * t.occupied().Seconds() / 5
	}
	return o
}

// floorOf gives what the rule promises a tenant, after the costs that no gate can spare it. Switches between
// contexts take up to a tenth of a card, and come out of the guarantees if nearly all is booked. A tenant
// that synchronises finds its neighbours' kernels queued each time, and shares its bursts with their guarantees.
func floorOf(t *modelTenant, alone float64, all []*modelTenant) float64 {
	var queued time.Duration
	others := 0.0
	for _, other := range all {
		if other != t && other.cards&t.cards != 0 {
			queued += (shortQueue + other.kernel*time.Duration(max(other.meetEvery, 1))) * time.Duration(max(other.processes, other.streams, 1))
			others += other.guarantee
		}
	}
	if work := time.Duration(t.burst) * t.kernel; work > 0 && t.pace == 0 {
		alone = 100 / (100/alone + others/(1-others) + float64(queued)/float64(work))
	} else if work > 0 {
		alone = 100 / (100/alone + float64(2*turn)/float64(work))
	}
	if t.guarantee+others > 0.85 {
		return min(90*t.guarantee, alone)
	}
	return min(100*t.guarantee, alone)
}

func sum(parts []float64) (total float64) {
	for _, part := range parts {
		total += part
	}
	return total
}

// possible gives work that some cards can be shown to do within the bounds. One way is not to throttle, if that stays
// inside them. Another is to give them to one tenant at a time: for long enough to reach its floor, and then for equal times.
// It gives 0 if the tenants' cards differ: a share that waits for one of its cards then leaves another idle.
func possible(tenants []*modelTenant, alone, floors, free []float64) (work float64) {
	if slices.ContainsFunc(tenants, func(t *modelTenant) bool { return t.cards != tenants[0].cards }) {
		return 0
	}
	work = sum(free)
	parts, left := slices.Clone(floors), 1.0
	for i, t := range tenants {
		if left -= floors[i] / alone[i]; free[i] < floors[i] || free[i] > 100*cmp.Or(t.ceiling, 1) {
			work = 0
		}
	}
	if left < 0 {
		return work
	}
	for range 20 {
		each := left / float64(len(tenants))
		for i, t := range tenants {
			more := min(each*alone[i], 100*cmp.Or(t.ceiling, 1)-parts[i])
			parts[i], left = parts[i]+more, left-more/alone[i]
		}
	}
	return max(work, sum(parts))
}

// The rule is in the package's comment. Each figure is over 5 s, and may be 2 points off.
func TestRuleHoldsForAnyPrograms(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			tenants := randomNode(rand.New(rand.NewPCG(seed, 25)))
			got, free := measured(seed, false, tenants...), measured(seed, true, tenants...).work
			var alone, floors []float64
			for i, tenant := range tenants {
				alone = append(alone, measured(seed, true, tenant).work[0])
				floors = append(floors, floorOf(tenant, alone[i], tenants))
				if tenant.meetEvery == 0 && got.work[i] < floors[i]-2 || got.time[i] < floors[i]-2 {
					t.Errorf("tenant %d is under its floor of %.1f", i, floors[i])
				}
				if tenant.ceiling > 0 && got.time[i] > 100*tenant.ceiling+got.saved[i]+2 {
					t.Errorf("tenant %d is over its ceiling, with %.1f", i, got.time[i])
				}
			}
			if work, most := sum(got.work), possible(tenants, alone, floors, free); work < 0.95*most {
				t.Errorf("each card did %.1f of a possible %.1f", work, most)
			}
			for i, tenant := range tenants {
				if t.Failed() {
					t.Logf("cards %b, guarantee %v, ceiling %v, %v: got %.1f, %.1f alone, %.1f with no throttling",
						tenant.cards, tenant.guarantee, tenant.ceiling, tenant.program, got.work[i], alone[i], free[i])
				}
			}
		})
	}
}

func (p program) String() string {
	return fmt.Sprintf("kernels of %v each %v, %d processes, %d streams, bursts of %d with %v before and %v after the wait, collectives each %d",
		p.kernel, p.pace, p.processes, p.streams, p.burst, p.overlap, p.pause, p.meetEvery)
}
