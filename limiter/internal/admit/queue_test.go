package admit

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

type job struct {
	*Waiter
	name    string
	seconds int
	gpus    []share.GPU
}

// model is a node of 16Gi cards, with its queue, in steps of a second.
type model struct {
	t       testing.TB
	count   int
	policy  Policy
	running []*job
	queue   []*job
	arrived int64
}

func (m *model) state() ([]Card, map[string]Total) {
	cards, totals := cardsWith(make([]share.Bytes, m.count)...), map[string]Total{}
	for _, j := range m.running {
		totals[j.Ask.Request.User] = totals[j.Ask.Request.User].With(j.gpus)
		for _, g := range j.gpus {
			c := &cards[slices.IndexFunc(cards, func(c Card) bool { return c.UUID == g.UUID })]
			if c.Booked, c.Compute, c.Caps = c.Booked+g.Cap, c.Compute+g.Compute, append(c.Caps, g.Cap); c.Booked > c.Usable || c.Compute > 100 {
				m.t.Fatalf("%s is overbooked: %+v", c.Label, c)
			}
		}
	}
	return cards, totals
}

func (m *model) submit(keys string, seconds int) (*job, error) {
	cards, _ := m.state()
	m.arrived++
	r := request(m.t, keys)
	w, err := NewWaiter(client.Ask{Request: r}, time.Unix(m.arrived, 0), cards, m.policy)
	j := &job{Waiter: w, name: r.Name, seconds: seconds}
	if err == nil {
		m.queue = append(m.queue, j)
	}
	return j, err
}

// dispatch starts whoever may start, and says what became of each, in the queue's order.
func (m *model) dispatch() (outcome []string) {
	cards, totals := m.state()
	jobs, order := map[*Waiter]*job{}, make([]*Waiter, len(m.queue))
	for i, j := range m.queue {
		jobs[j.Waiter], order[i] = j, j.Waiter
	}
	Order(order, totals)
	plan, waiting := NewPlan(cards, totals, m.policy), slices.Clone(order)
	m.queue = nil
	for _, w := range order {
		j := jobs[w]
		var reason client.WaitReason
		if j.gpus, reason = plan.Next(w); j.gpus == nil {
			m.queue, outcome = append(m.queue, j), append(outcome, j.name+":"+string(reason))
			continue
		}
		waiting = slices.DeleteFunc(waiting, func(other *Waiter) bool { return other == w })
		Started(w, waiting)
		m.running, outcome = append(m.running, j), append(outcome, j.name)
	}
	return outcome
}

func (m *model) tick() {
	m.running = slices.DeleteFunc(m.running, func(j *job) bool { j.seconds--; return j.seconds <= 0 })
}

func TestWhoStartsAndWhoWaits(t *testing.T) {
	quotas := config.Config{Quotas: map[string]config.Quota{
		"q": {Memory: &share.Memory{Bytes: 8 * share.GiB}, Compute: new(share.Percent(50)), Shares: new(2)},
	}}
	for _, c := range []struct {
		cards                int
		running, queue, want string
	}{
		{1, "memory=16Gi", "name=a memory=4Gi, name=b memory=4Gi priority=high, name=c memory=4Gi priority=low", "b:room a:room c:room"},
		{1, "memory=4Gi user=x", "name=a memory=6Gi user=x, name=b memory=6Gi user=y, name=c memory=6Gi user=y", "b a c:room"},
		{1, "", "name=a memory=5Gi user=x, name=b memory=5Gi user=x, name=c memory=5Gi user=x, name=d memory=5Gi user=y", "a d b c:room"},

		// Once the 8Gi has gone, a needs 12Gi of the 16Gi, so only 4Gi may be taken meanwhile.
		{1, "memory=8Gi", "name=a memory=12Gi, name=b memory=5Gi, name=c memory=3Gi, name=d memory=2Gi", "a:room b:turn c d:turn"},
		{1, "memory=6Gi, memory=4Gi", "name=a memory=10Gi, name=b memory=1Gi", "a:room b:turn"},
		{2, "memory=8Gi, memory=8Gi", "name=a memory=16Gi, name=b memory=1Gi", "a:room b:turn"},
		{2, "memory=8Gi devices=0", "name=a memory=16Gi devices=0, name=b memory=16Gi", "a:room b"},
		{2, "memory=8Gi", "name=a memory=12Gi gpus=2, name=b memory=5Gi, name=c memory=4Gi", "a:room b:turn c"},
		{1, "memory=1Gi compute=60", "name=a memory=1Gi compute=90, name=b memory=1Gi compute=20, name=c memory=1Gi", "a:room b:turn c"},

		{1, "memory=4Gi user=q", "name=a memory=6Gi user=q, name=b memory=1Gi user=q, name=c memory=12Gi user=x", "c a:quota b:quota"},
		{1, "memory=1Gi compute=30 user=q", "name=a memory=1Gi compute=30 user=q", "a:quota"},
		{1, "memory=1Gi user=q, memory=1Gi user=q", "name=a memory=1Gi user=q", "a:quota"},
		{1, "memory=16Gi", "memory=9Gi user=q", "over a quota by itself"},
		{2, "", "memory=1Gi gpus=2 compute=30 user=q", "over a quota by itself"},
		{1, "memory=16Gi", "memory=17Gi", "no GPU has 17Gi"},
	} {
		m := &model{t: t, count: c.cards, policy: Policy{Quota: quotas.QuotaOf}}
		var got []string
		var err error
		for _, list := range []string{c.running, c.queue} {
			for keys := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' }) {
				_, err = m.submit(keys, 1)
			}
			got = m.dispatch()
		}
		check(t, c, strings.Join(got, " "), err, c.want)
	}
}

func TestBusyCardIsPassedOverWhenSpreading(t *testing.T) {
	cards := cardsWith(2, 6)
	cards[0].Load = 90
	gpus, err := Place(client.Ask{Request: request(t, "memory=1Gi")}, cards, Policy{})
	check(t, "busy", gpus[0].UUID, err, "GPU-a1")
}

// The job starts at the same moment whether or not a stream of later ones is let past it.
func TestLaterRequestsNeverDelayTheFirst(t *testing.T) {
	for seed := range uint64(300) {
		var started [2]int
		passed := 0
		for withOthers := range 2 {
			random := rand.New(rand.NewPCG(seed, 0))
			m := &model{t: t, count: 1 + random.IntN(3)}
			for range 12 {
				_, _ = m.submit(fmt.Sprintf("memory=%dGi", 1+random.IntN(9)), 1+random.IntN(30))
			}
			m.dispatch()
			m.queue = nil
			first, _ := m.submit(fmt.Sprintf("memory=%dGi gpus=%d", 6+random.IntN(11), 1+random.IntN(m.count)), 1)
			for m.dispatch(); first.gpus == nil; m.dispatch() {
				if started[withOthers]++; withOthers == 1 {
					_, _ = m.submit(fmt.Sprintf("memory=%dGi", 1+random.IntN(4)), 1000)
					passed++
				}
				m.tick()
			}
		}
		if started[0] != started[1] {
			t.Fatalf("seed %d: it starts after %d s alone, and after %d s beside %d later requests", seed, started[0], started[1], passed)
		}
	}
}

// Its user holds more than the others, who would therefore always come first.
func TestLargeJobIsNotStarvedByUsersWhoHoldLess(t *testing.T) {
	for _, size := range []int{3, 10} {
		m := &model{t: t, count: 1}
		_, _ = m.submit("memory=4Gi user=big", 1e9)
		_, _ = m.submit(fmt.Sprintf("memory=%dGi user=u", size), 2)
		m.dispatch()
		large, _ := m.submit("memory=12Gi user=big", 1)
		for second := 0; large.gpus == nil; second++ {
			if second > 3*maxPassed {
				t.Fatalf("it still waits beside jobs of %dGi", size)
			}
			_, _ = m.submit(fmt.Sprintf("memory=%dGi user=u%d", size, second), 2)
			m.tick()
			m.dispatch()
		}
	}
}

// BenchmarkBookedWhileAnythingWaits keeps 50 requests of five users waiting for four cards of 16Gi. Each runs for 1 to 100 s.
func BenchmarkBookedWhileAnythingWaits(b *testing.B) {
	for name, sizes := range map[string][]int{
		"1-4Gi": {1, 2, 3, 4}, "1-8Gi": {1, 2, 3, 4, 5, 6, 7, 8},
		"mostly-small": {1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 6, 8, 12}, "1-16Gi": {1, 2, 4, 8, 12, 16},
	} {
		b.Run(name, func(b *testing.B) {
			var booked, seconds float64
			for b.Loop() {
				m, random := &model{t: b, count: 4}, rand.New(rand.NewPCG(1, 0))
				for range 20_000 {
					for len(m.queue) < 50 {
						_, _ = m.submit(fmt.Sprintf("memory=%dGi user=u%d", sizes[random.IntN(len(sizes))], random.IntN(5)), 1+random.IntN(100))
					}
					m.dispatch()
					cards, _ := m.state()
					for _, c := range cards {
						booked += float64(c.Booked) / float64(c.Usable) / float64(len(cards))
					}
					seconds++
					m.tick()
				}
			}
			b.ReportMetric(100*booked/seconds, "%-booked")
			b.ReportMetric(0, "ns/op")
		})
	}
}
