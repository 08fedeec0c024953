package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/share"
)

type job struct {
	*Waiter
	seconds int
	share   Share
}

// model is a node of 16Gi cards, with its line, in steps of a second.
type model struct {
	t          testing.TB
	count      int
	policy     admit.Policy
	hostMemory share.Bytes
	running    []*job
	line       Scheduler
	jobs       []*job
	made       int
	now        time.Time
}

func (m *model) state() State {
	state := State{Now: m.now, Totals: map[string]admit.Total{}, Policy: m.policy, HostMemory: m.hostMemory}
	for i := range m.count {
		state.Cards = append(state.Cards, admit.Card{Index: i, UUID: fmt.Sprint("GPU-a", i), Usable: 16 * gi})
	}
	for _, j := range m.running {
		state.Shares, state.Totals[j.user()] = append(state.Shares, j.share), state.Totals[j.user()].With(j.share.GPUs)
		for _, g := range j.share.GPUs {
			c := &state.Cards[g.UUID[len(g.UUID)-1]-'0']
			if c.Book(g); c.Booked > c.Usable || c.Compute > 100 {
				m.t.Fatalf("%s is overbooked: %+v", c.UUID, c)
			}
		}
	}
	state.Soon = state.Cards
	return state
}

// submit takes a request's keys. With service its share is one, and with idle=SIZE it may be parked in that much host memory.
func (m *model) submit(keys string, seconds int) (j *job, err error) {
	m.made++
	j = &job{seconds: seconds}
	r := share.Request{Wait: new(share.Forever)}
	for pair := range strings.FieldsSeq(keys) {
		switch key, value, _ := strings.Cut(pair, "="); key {
		case "service":
			j.share.Service = true
		case "idle":
			j.share.IdleSince, j.share.Image = m.now.Add(time.Duration(m.made)), share.Bytes(value[0]-'0')*gi
		default:
			if err := r.Set(key, value); err != nil {
				m.t.Fatal(err)
			}
		}
	}
	id := share.ID(r.Name)
	if id == "" {
		id = share.ID(fmt.Sprint(m.made))
	}
	ask := client.Ask{Owner: share.Owner{Kind: share.KindExec}, Request: r}
	if j.Waiter, err = NewRequest(ledger.Queued{ID: id, Ask: ask, Since: m.now}, m.state().Cards, m.policy); err == nil {
		m.line.Join(j.Waiter)
		m.jobs, j.calling = append(m.jobs, j), true
	}
	return j, err
}

// dispatch starts whoever may start, and says what became of each, in the line's order.
func (m *model) dispatch() (outcome []string) {
	m.line.apply(m.state())
	slices.SortFunc(m.jobs, func(a, b *job) int { return a.decision.Place - b.decision.Place })
	m.jobs = slices.DeleteFunc(m.jobs, func(j *job) bool {
		switch d := j.decision; {
		case d.Parks != nil:
			outcome = append(outcome, fmt.Sprint(j.ID, d.Parks))
		case j.granted == nil:
			outcome = append(outcome, fmt.Sprint(j.ID, ":", d.Reason))
		default:
			j.share.Share, j.share.Uses = &share.Share{ID: j.ID, User: j.user(), GPUs: j.granted, Created: m.now}, make([]share.Bytes, len(j.granted))
			if limit := j.Ask.Request.TimeLimit; limit != 0 {
				j.share.Ends = m.now.Add(limit)
			}
			m.running, outcome = append(m.running, j), append(outcome, string(j.ID))
			m.line.Leave(j.Waiter)
		}
		return j.granted != nil
	})
	return outcome
}

func (m *model) tick() {
	m.now = m.now.Add(time.Second)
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

		{1, "memory=8Gi time-limit=1h", "name=a memory=16Gi, name=b memory=4Gi time-limit=61m, name=c memory=4Gi, name=d memory=8Gi time-limit=1h", "a:room b:turn c:turn d"},
		{1, "memory=4Gi time-limit=1h, memory=4Gi", "name=a memory=16Gi, name=b memory=1Gi time-limit=1s", "a:room b:turn"},
		{1, "memory=8Gi time-limit=1h", "name=a memory=16Gi, name=b memory=1Gi time-limit=1m park-after=1m", "a:room b:turn"},
		{2, "memory=8Gi time-limit=1h, memory=8Gi time-limit=9h", "name=a memory=16Gi, name=b memory=8Gi time-limit=2h, name=c memory=8Gi time-limit=2h", "a:room b c:turn"},

		{1, "memory=4Gi user=q", "name=a memory=6Gi user=q, name=b memory=1Gi user=q, name=c memory=12Gi user=x", "c a:quota b:quota"},
		{1, "memory=1Gi compute=30 user=q", "name=a memory=1Gi compute=30 user=q", "a:quota"},
		{1, "memory=1Gi user=q, memory=1Gi user=q", "name=a memory=1Gi user=q", "a:quota"},
		{1, "memory=16Gi", "memory=9Gi user=q", "over a quota by itself"},
		{2, "", "memory=1Gi gpus=2 compute=30 user=q", "over a quota by itself"},
		{1, "memory=16Gi", "memory=17Gi", "no GPU has 17Gi"},

		{1, "memory=6Gi service", "name=a memory=12Gi, name=b memory=10Gi", "a:service b"},
		{1, "memory=2Gi service, memory=6Gi", "name=a memory=12Gi, name=b memory=8Gi", "a:room b:turn"},
		{1, "memory=6Gi service user=q", "name=a memory=4Gi user=q, name=b memory=1Gi user=q", "a:quota b"},

		{1, "name=x memory=8Gi idle=1", "name=a memory=8Gi", "a"},
		{1, "name=x memory=4Gi idle=1, memory=8Gi", "name=a memory=12Gi", "a:room"},
		{1, "name=x memory=4Gi idle=1, name=y memory=4Gi idle=1, memory=8Gi", "name=a memory=3Gi", "a[x]"},
		{1, "name=x memory=2Gi idle=1, name=y memory=8Gi idle=1, memory=6Gi", "name=a memory=8Gi", "a[y]"},
		{1, "name=x memory=8Gi idle=9, name=y memory=4Gi idle=1, name=z memory=4Gi idle=1", "name=a memory=8Gi", "a[y z]"},
		{1, "name=x memory=8Gi idle=5, name=y memory=8Gi idle=5", "name=a memory=12Gi", "a:room"},
		{1, "name=x memory=8Gi idle=1, name=y memory=8Gi idle=1", "name=a memory=4Gi, name=b memory=4Gi, name=c memory=4Gi", "a[x] b:room c[y]"},
		{1, "name=x memory=8Gi idle=1, memory=8Gi user=q", "name=a memory=4Gi user=q", "a:quota"},
	} {
		m := &model{t: t, count: c.cards, hostMemory: 8 * gi, policy: admit.Policy{Quota: quotas.QuotaOf}}
		var got []string
		var err error
		for _, list := range []string{c.running, c.queue} {
			for keys := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' }) {
				_, err = m.submit(keys, 1)
			}
			got = m.dispatch()
		}
		if got := strings.Join(got, " "); err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: got %q, %v", c, got, err)
		}
	}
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
			m.jobs, m.line.waiters = nil, nil
			first, _ := m.submit(fmt.Sprintf("memory=%dGi gpus=%d", 6+random.IntN(11), 1+random.IntN(m.count)), 1)
			for m.dispatch(); first.granted == nil; m.dispatch() {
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

// Jobs end at their limits or earlier. No request starts after any latest start that it was given.
func TestBackfillKeepsEachLatestStart(t *testing.T) {
	promised := 0
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 0))
		m, latest := &model{t: t, count: 1 + random.IntN(4)}, map[*job]time.Time{}
		for range 600 {
			for len(m.jobs) < 12 {
				seconds := 1 + random.IntN(60)
				keys := fmt.Sprintf("memory=%dGi gpus=%d compute=%d%% user=u%d", 1+random.IntN(16), 1+random.IntN(m.count)/2, 1+random.IntN(40), random.IntN(3))
				if random.IntN(10) > 0 {
					keys += fmt.Sprintf(" time-limit=%ds", seconds*(1+random.IntN(2)))
				}
				_, _ = m.submit(keys, seconds)
			}
			m.dispatch()
			for _, j := range m.jobs {
				if at := j.decision.LatestStart; !at.IsZero() && (latest[j].IsZero() || at.Add(-Grace).Before(latest[j])) {
					latest[j], promised = at.Add(-Grace), promised+1
				}
				if !latest[j].IsZero() && !m.now.Before(latest[j]) {
					t.Fatalf("seed %d: %s still waits for %q at its latest start", seed, j.ID, j.decision.Reason)
				}
			}
			m.tick()
		}
	}
	if promised < 1000 {
		t.Errorf("only %d latest starts were given", promised)
	}
}

func TestRequestWaitsWhileTheNodeHasItsMostShares(t *testing.T) {
	m := &model{t: t, count: 1}
	for i := range admit.MaxShares {
		_, _ = m.submit("memory=1Mi", 1+min(i, 1))
	}
	m.dispatch()
	_, _ = m.submit("name=a memory=1Mi", 1)
	full := m.dispatch()
	m.tick()
	if got := fmt.Sprint(full, m.dispatch()); got != "[a:room] [a]" {
		t.Errorf("got %s", got)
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
		for second := 0; large.granted == nil; second++ {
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
		for limits, slack := range map[string]int{"exact": 1, "up-to-3x": 3} {
			b.Run(name+"/limits="+limits, func(b *testing.B) {
				for b.Loop() {
					none, with := playBacklog(b, sizes, 0, nil), playBacklog(b, sizes, slack, nil)
					b.ReportMetric(none.booked, "%-booked-without")
					b.ReportMetric(with.booked, "%-booked")
					b.ReportMetric(with.largestWait/none.largestWait, "x-wait-with-50-waiting")
					b.ReportMetric(playBacklog(b, sizes, slack, none.arrivals).largestWait/none.largestWait, "x-wait-with-same-arrivals")
				}
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}

type backlogResult struct {
	// largestWait is the mean wait of the jobs of the largest size.
	booked, largestWait float64
	arrivals            []int // in each second
}

// playBacklog gives each job a time limit of 1 to slack times what it needs. Jobs come as arrivals says, or else whenever fewer than 50 wait.
func playBacklog(t testing.TB, sizes []int, slack int, arrivals []int) (r backlogResult) {
	const seconds = 20_000
	m, jobs, limits := &model{t: t, count: 4}, rand.New(rand.NewPCG(1, 0)), rand.New(rand.NewPCG(2, 0))
	var largest []*job
	for second := range seconds {
		count := 50 - len(m.jobs)
		if arrivals != nil {
			count = arrivals[second]
		}
		r.arrivals = append(r.arrivals, count)
		for range count {
			size, runs := sizes[jobs.IntN(len(sizes))], 1+jobs.IntN(100)
			keys := fmt.Sprintf("memory=%dGi user=u%d", size, jobs.IntN(5))
			if slack > 0 {
				keys += fmt.Sprintf(" time-limit=%ds", runs+limits.IntN(runs*(slack-1)+1))
			}
			if j, _ := m.submit(keys, runs); size == slices.Max(sizes) {
				largest = append(largest, j)
			}
		}
		m.dispatch()
		for _, c := range m.state().Cards {
			r.booked += 100 * float64(c.Booked) / float64(c.Usable) / float64(m.count) / seconds
		}
		m.tick()
	}
	for _, j := range largest {
		started := m.now
		if j.granted != nil {
			started = j.share.Created
		}
		r.largestWait += started.Sub(j.Since).Seconds() / float64(len(largest))
	}
	return r
}

func BenchmarkPlanWith1000Waiting(b *testing.B) {
	m := &model{t: b, count: 4}
	for i := range 1020 {
		_, _ = m.submit(fmt.Sprintf("memory=%dGi user=u%d", 3+i%3, i%5), 1)
	}
	m.dispatch()
	state := m.state()
	for b.Loop() {
		m.line.apply(state)
	}
}
