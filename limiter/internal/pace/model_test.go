package pace

import (
	"fmt"
	"math/rand/v2"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	ms   = time.Millisecond
	tick = 50 * time.Microsecond
)

// model is a card in virtual time. Its processes take turns of 1 ms and queue a
// few milliseconds of work, and the meters and the arbiter run as in a Pacer.
type model struct {
	now, lastStep, nextStep time.Duration
	round                   round
	tenants                 []*modelTenant
	workers                 []*worker
	turn                    int
	turnLeft                time.Duration
	// delay is the most by which a step comes late.
	delay  time.Duration
	random *rand.Rand
}

type modelTenant struct {
	terms
	kernel    time.Duration
	processes int
	// burst kernels are followed by a wait for them and then by pause. 0 is for ever.
	burst int
	pause time.Duration
	// lie replaces its reports.
	lie func(now time.Duration) []pages.Progress

	resting, frozen bool
	got, charged    time.Duration
	held            time.Duration
	meter           meter
	workers         []*worker
}

type worker struct {
	tenant *modelTenant
	index  int
	report pages.Progress
	// queued kernels, of which the first has run for done, since began if it has.
	queued, launched    int
	done, began, wakeAt time.Duration
}

func newModel(seed uint64, tenants ...*modelTenant) *model {
	m := &model{tenants: tenants, random: rand.New(rand.NewPCG(seed, 5))}
	for i, t := range tenants {
		for _, other := range tenants {
			t.outranks, t.outranked = t.outranks || t.priority > other.priority, t.outranked || t.priority < other.priority
		}
		m.round.contenders = append(m.round.contenders, contender{id: share.ID(fmt.Sprint(i)), terms: t.terms, history: newcomer})
		for range max(t.processes, 1) {
			t.workers = append(t.workers, &worker{tenant: t, index: i, began: -1})
		}
		m.workers = append(m.workers, t.workers...)
	}
	return m
}

// run gives each tenant's GPU time in the period, in percent.
func (m *model) run(period time.Duration) []float64 {
	parts := make([]float64, len(m.tenants))
	for i, t := range m.tenants {
		parts[i] = -100 * float64(t.got) / float64(period)
	}
	for end := m.now + period; m.now < end; m.now += tick {
		for _, w := range m.workers {
			w.act(m.now, m.round.contenders[w.index].closed)
		}
		m.serve()
		if m.now >= m.nextStep {
			m.step()
		}
	}
	for i, t := range m.tenants {
		parts[i] += 100 * float64(t.got) / float64(period)
	}
	return parts
}

func (w *worker) act(now time.Duration, closed bool) {
	t := w.tenant
	if t.frozen || t.lie != nil {
		return
	}
	wants := !t.resting && now >= w.wakeAt && (t.burst == 0 || w.launched < t.burst)
	for wants && !closed && time.Duration(w.queued)*t.kernel-w.done < 3*ms {
		if w.queued++; w.queued == 1 {
			w.report.Starts++
		}
		w.launched++
		wants = w.launched != t.burst
	}
	if w.report.Waiting = wants && closed; w.report.Waiting {
		t.held += tick
	}
	w.report.Running = w.queued > 0 || w.report.Running && now < w.wakeAt-t.pause+3*tick
	w.report.Beat++
}

func (m *model) serve() {
	for range m.workers {
		if m.turnLeft > 0 && m.workers[m.turn].queued > 0 {
			break
		}
		m.turn, m.turnLeft = (m.turn+1)%len(m.workers), ms
	}
	w := m.workers[m.turn]
	if w.queued == 0 {
		return
	}
	if w.began < 0 {
		w.began = m.now
	}
	m.turnLeft -= tick
	w.tenant.got += tick
	if w.done += tick; w.done < w.tenant.kernel {
		return
	}
	if !w.tenant.frozen {
		w.report.Busy += m.now + tick - w.began
	}
	w.done, w.began = 0, m.now+tick
	if w.queued--; w.queued == 0 {
		w.began = -1
		if w.launched == w.tenant.burst {
			w.launched, w.wakeAt = 0, m.now+tick+w.tenant.pause
		}
	}
}

func (m *model) step() {
	dt := m.now - m.lastStep
	meters, reports := make([]*meter, len(m.tenants)), make([][]pages.Progress, len(m.tenants))
	for i, t := range m.tenants {
		meters[i] = &t.meter
		for _, w := range t.workers {
			reports[i] = append(reports[i], w.report)
		}
		if t.lie != nil {
			reports[i] = t.lie(m.now)
		}
	}
	for i, did := range measure(meters, reports, dt) {
		m.round.contenders[i].activity = did
		m.tenants[i].charged += did.used
	}
	m.round = arbitrate(m.round, dt)
	m.lastStep, m.nextStep = m.now, m.now+m.round.pause()+time.Duration(m.random.Int64N(int64(m.delay+tick)))
}
