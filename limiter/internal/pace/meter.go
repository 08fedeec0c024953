package pace

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
)

const (
	// silence is how long a pulse may stand still before its process counts as stopped or dead.
	silence = 50 * time.Millisecond
	// jitter is how far a report may lag the work that it covers.
	jitter = 10 * time.Millisecond
)

// meter turns the pulses of one tenant's processes into GPU time.
//
// A card gives equal turns to the processes that have work, and a process's
// timestamps count the others' turns too. So each is charged its part of the
// time in which it is seen running. That guess comes at once, even in a long
// kernel. The timestamps then take off the gaps, and add what was not seen.
type meter struct {
	processes []process // by slot
	primed    bool
}

type process struct {
	pages.Pulse
	quietFor time.Duration
	// fresh is set if it has just reported, so that little of what was seen is still to come.
	fresh bool
	// Since it was last settled: how long it was seen running, its part of that,
	// what it reported, and how long ago that was.
	seen, guessed, reported, age time.Duration
	// lag is time that was seen before then, and may yet be reported.
	lag time.Duration
}

func (p *process) alive() bool {
	return p.quietFor < silence
}

// read takes in the pulses after dt. Its activity lacks the GPU time, which charge gives.
func (m *meter) read(pulses []pages.Pulse, dt time.Duration) activity {
	var a activity
	for slot := len(m.processes); slot < len(pulses); slot++ {
		p := process{quietFor: silence}
		if !m.primed {
			p.Pulse = pulses[slot] // what came before is not ours to charge
		}
		m.processes = append(m.processes, p)
	}
	m.processes, m.primed = m.processes[:len(pulses)], true
	for slot, pulse := range pulses {
		p := &m.processes[slot]
		if p.quietFor += dt; pulse.Beat != p.Beat {
			p.quietFor = 0
		}
		// Nobody has worked for longer than has passed.
		p.age += dt
		p.reported = min(p.reported+min(max(pulse.Busy-p.Busy, 0), p.age+silence), p.age+silence)
		p.fresh, p.Pulse = pulse.Busy != p.Busy, pulse
		if p.alive() {
			a.waiting = a.waiting || p.Waiting
			a.stuck = a.stuck || p.Stuck
			if p.Running {
				a.running++
			}
		}
	}
	return a
}

// charge gives the tenant's GPU time for the dt just read, in which that many
// processes of all tenants had work on the card.
func (m *meter) charge(dt time.Duration, running int) (used time.Duration) {
	for slot := range m.processes {
		p := &m.processes[slot]
		switch {
		case !p.alive() && p.reported == 0:
			p.seen, p.guessed = 0, 0 // it cannot report, so the guess stands
		case p.alive() && p.Running:
			part := dt / time.Duration(running)
			p.seen, p.guessed, used = p.seen+dt, p.guessed+part, used+part
			if p.fresh && p.seen >= quantum {
				used += p.settle(running)
			}
		case p.seen > 0 || p.reported > 0:
			used += p.settle(running)
			p.lag = 0
		}
	}
	return used
}

// settle gives what must be added to the guess, now that the process has reported.
func (p *process) settle(running int) time.Duration {
	unseen := p.reported - p.seen - p.lag
	part := 1 / float64(max(running, 1))
	if p.seen > 0 {
		part = float64(p.guessed) / float64(p.seen)
	}
	got := p.guessed + scale(max(unseen, 0), part)
	if got == p.seen+max(unseen, 0) {
		got = p.reported // it had the card to itself, so its timestamps are exact
	}
	correction := min(got, p.reported) - p.guessed
	p.seen, p.guessed, p.reported, p.age, p.lag = 0, 0, 0, 0, min(max(-unseen, 0), jitter)
	return correction
}
