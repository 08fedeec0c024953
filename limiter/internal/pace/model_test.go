package pace

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	us   = time.Microsecond
	ms   = time.Millisecond
	tick = 50 * us
)

// model is a node in virtual time. Each card gives its contexts turns of 1 ms, and takes 50 µs to switch.
// Each worker is a process with its library, and the meters and the arbiter run as in a Pacer.
type model struct {
	now, lastStep, nextStep time.Duration
	all                     []*contender
	tenants                 []*modelTenant
	cards                   []modelCard
	// free means that nobody is throttled. delay is the most by which a round comes late.
	free   bool
	delay  time.Duration
	random *rand.Rand
}

type modelCard struct {
	workers       []*worker
	turn          int
	now, turnLeft time.Duration
}

// program is what each of a tenant's processes does, on each of its cards.
type program struct {
	// pace is the time on the CPU before each launch.
	kernel, pace       time.Duration
	processes, streams int
	// burst kernels are followed by overlap on the CPU, a wait for them, and pause on the CPU. 0 is for ever.
	burst          int
	overlap, pause time.Duration
	// Each meetEvery kernels are followed by a collective, which spins until it has begun on every card.
	meetEvery int
}

type modelTenant struct {
	terms
	program
	// lie replaces its reports.
	lie func(now time.Duration) []pages.Progress

	resting, frozen bool
	charged, held   time.Duration
	workers         []*worker
	contender       *contender
}

type kernel struct {
	launched, left, spent time.Duration
	meet                  int
	// heavy is set if it was launched behind more than a turn of work, or had to wait.
	heavy bool
}

type worker struct {
	tenant *modelTenant
	part   *part
	ranks  []*worker
	report pages.Progress

	queue             []kernel
	queued, got, spun time.Duration
	heavy             int
	began, endedAt    time.Duration
	arrived           int // the last collective

	freeAt                 time.Duration // of the CPU
	launched, met, inBurst int
	passed                 uint32
	crowded                bool
	lead                   time.Duration
}

func newModel(seed uint64, tenants ...*modelTenant) *model {
	m := &model{tenants: tenants, random: rand.New(rand.NewPCG(seed, 5))}
	var present [priorities]cardSet
	for _, t := range tenants {
		present[t.priority] |= t.cards
		m.cards = append(m.cards, make([]modelCard, max(bits.Len64(uint64(t.cards))-len(m.cards), 0))...)
	}
	for i, t := range tenants {
		t.contender = &contender{id: share.ID(fmt.Sprint(i)), terms: t.terms, account: newAccount}
		t.contender.compare(present)
		m.all = append(m.all, t.contender)
		for card := range m.cards {
			if t.cards&(1<<card) != 0 {
				t.contender.parts = append(t.contender.parts, &part{card: card})
			}
		}
		for range max(t.processes, 1) {
			ranks := make([]*worker, len(t.contender.parts))
			for j, p := range t.contender.parts {
				ranks[j] = &worker{tenant: t, part: p, ranks: ranks, began: -1, lead: 3 * ms, freeAt: time.Duration(m.random.Int64N(int64(ms)))}
				m.cards[p.card].workers = append(m.cards[p.card].workers, ranks[j])
			}
			t.workers = append(t.workers, ranks...)
		}
	}
	return m
}

// run gives each tenant's work in the period, in percent of each of its cards. Spinning is no work.
func (m *model) run(period time.Duration) []float64 {
	before := make([]time.Duration, len(m.tenants))
	for i, t := range m.tenants {
		before[i] = t.got()
	}
	for end := m.now + period; m.now < end; m.now += tick {
		for i := range m.cards {
			for _, w := range m.cards[i].workers {
				w.act(m)
			}
			m.cards[i].serve(m.now + tick)
		}
		if m.now >= m.nextStep && !m.free {
			m.step()
		}
	}
	parts := make([]float64, len(m.tenants))
	for i, t := range m.tenants {
		parts[i] = 100 * float64(t.got()-before[i]) / float64(period)
	}
	return parts
}

// got gives its work on the card where it has done least, as a share's cards are to move together.
func (t *modelTenant) got() time.Duration {
	onCard := map[int]time.Duration{}
	for _, w := range t.workers {
		onCard[w.part.card] += w.got
	}
	return slices.Min(slices.Collect(maps.Values(onCard)))
}

// occupied gives its GPU time on its busiest card, the spinning of collectives included.
func (t *modelTenant) occupied() time.Duration {
	onCard := map[int]time.Duration{}
	for _, w := range t.workers {
		onCard[w.part.card] += w.got + w.spun
	}
	return slices.Max(slices.Collect(maps.Values(onCard)))
}

func (w *worker) act(m *model) {
	t := w.tenant
	if t.frozen || t.lie != nil {
		return
	}
	w.report.Waiting = false
	for w.freeAt = max(w.freeAt, m.now); !t.resting && w.freeAt < m.now+tick; {
		if !w.next(m) {
			break
		}
	}
	if w.report.Waiting {
		t.held += tick
	}
	w.report.Running = len(w.queue) > 0 || w.report.Running && m.now < w.endedAt+3*tick
	w.report.Beat++
}

// next makes the program's next call, and reports whether that has returned.
func (w *worker) next(m *model) bool {
	t, c := w.tenant, w.tenant.contender
	meets := t.meetEvery > 0 && w.launched/t.meetEvery > w.met
	if t.burst > 0 && w.inBurst == t.burst && !meets {
		if len(w.queue) == 0 {
			w.inBurst, w.freeAt, w.report.Waits = 0, w.freeAt+t.pause, w.report.Waits+1
		}
		return len(w.queue) == 0
	}
	if w.part.passes == 0 {
		w.passed = 0
	}
	if c.closed && w.passed >= w.part.passes {
		w.report.Waiting, w.crowded = true, false
		return false
	}
	if w.crowded && len(w.queue) == 0 {
		w.lead, w.crowded = min(2*w.lead, c.queueTime()), false
	}
	lead := min(w.lead, c.queueTime()) * time.Duration(max(t.streams, 1))
	if c.outranked() {
		lead = 300 * us
	}
	if m.free && len(w.queue) >= 1024 || !m.free && w.queued > lead {
		w.crowded = true
		return false
	}
	k := kernel{launched: w.freeAt, left: t.kernel}
	if meets {
		w.met++
		k = kernel{launched: w.freeAt, left: 5 * us, meet: w.met}
	} else if w.launched, w.inBurst = w.launched+1, w.inBurst+1; w.inBurst == t.burst {
		w.freeAt += t.overlap
	}
	w.queued += k.left
	if k.heavy = w.queued > min(turn, lead); k.heavy {
		w.heavy++
	}
	w.queue, w.report.Light, w.passed = append(w.queue, k), w.heavy == 0, w.passed+1
	w.freeAt += cmp.Or(t.pace, us)
	return true
}

func (c *modelCard) serve(end time.Duration) {
	ready := func(w *worker) bool { return len(w.queue) > 0 && w.queue[0].launched <= c.now }
	for c.now < end {
		was := c.turn
		for range c.workers {
			if c.turnLeft > 0 && ready(c.workers[c.turn]) {
				break
			}
			c.turn, c.turnLeft = (c.turn+1)%len(c.workers), turn
		}
		switch {
		case len(c.workers) == 0 || !ready(c.workers[c.turn]):
			c.now += 5 * us
		case c.turn != was:
			c.now += switchTime
		default:
			spent := c.workers[c.turn].work(c.now, min(c.turnLeft, end-c.now))
			c.now, c.turnLeft = c.now+spent, c.turnLeft-spent
		}
	}
}

// work runs its first kernel for at most some time, and gives how long.
func (w *worker) work(now, most time.Duration) time.Duration {
	k := &w.queue[0]
	if w.began < 0 {
		w.began = now
	}
	w.arrived = max(w.arrived, k.meet)
	for _, rank := range w.ranks {
		if rank.arrived < k.meet {
			w.report.Light = w.report.Light && now-w.began < 4*ms
			w.spun, k.spent = w.spun+most, k.spent+most
			return most
		}
	}
	spent := min(k.left, most)
	now, k.left, w.queued, w.got = now+spent, k.left-spent, w.queued-spent, w.got+spent
	if k.spent += spent; k.left == 0 {
		span := now - w.began
		if w.report.Light {
			span = k.spent
			w.report.LightBusy += span
		}
		if !w.tenant.frozen {
			w.report.Busy += span
		}
		if k.heavy {
			w.heavy--
		}
		if w.queue, w.began, w.endedAt = w.queue[1:], now, now; len(w.queue) == 0 {
			w.began = -1
		} else {
			w.report.Light = w.heavy == 0
		}
	}
	return spent
}

func (m *model) step() {
	for _, t := range m.tenants {
		for _, p := range t.contender.parts {
			p.reports = p.reports[:0]
			for _, w := range m.cards[p.card].workers {
				if w.tenant == t {
					p.reports = append(p.reports, w.report)
				}
			}
			if t.lie != nil {
				p.reports = t.lie(m.now)
			}
		}
	}
	pause := arbitrate(m.all, len(m.cards), m.now-m.lastStep)
	for _, t := range m.tenants {
		for _, p := range t.contender.parts {
			t.charged += p.used
		}
		if t.contender.outranks() && t.contender.idleFor > 0 {
			pause = min(pause, notifyPause) // it would be told of new work
		}
	}
	m.lastStep, m.nextStep = m.now, m.now+pause+time.Duration(m.random.Int64N(int64(m.delay+tick)))
}
