package pace

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
)

const (
	// silence is how long a report may stand still before its process counts as stopped or dead.
	silence = 50 * time.Millisecond
	// jitter is how far a report may lag the work that it covers.
	jitter = 10 * time.Millisecond
	// turn is about how long a card stays with one context while others wait.
	turn = time.Millisecond
)

// meter turns the reports of one tenant's processes into GPU time.
//
// A card gives turns to the processes that have work, and a process's timestamps
// count the others' turns too. So each is charged its part of the time in which
// it is seen running. That guess comes at once, even in a long kernel. The
// timestamps then take off the gaps, and add what was not seen.
type meter struct {
	processes []process // by slot
	primed    bool
	// slept is the time before the next step in which the meter took in nothing.
	slept time.Duration
}

type process struct {
	pages.Progress
	quietFor, runningFor time.Duration
	// fresh is set if it has just reported, so that little of what was seen is still to come.
	fresh bool
	// burst is how long its work has lately lasted from each start, if that is less than a turn.
	burst time.Duration
	// demand is the part of a turn that it took since the last step.
	demand float64
	// lag is time that was seen before it was last settled, and may yet be reported.
	lag time.Duration
	unsettled
}

// unsettled is what is known of a process since its guess was last corrected.
type unsettled struct {
	age, seen, guessed, reported time.Duration
	starts                       int
}

// measure takes in each tenant's reports after dt, and gives what each did.
func measure(meters []*meter, reports [][]pages.Progress, dt time.Duration) []activity {
	activities := make([]activity, len(meters))
	running, demands := 0, 0.0
	for i, m := range meters {
		activities[i] = m.read(reports[i], dt)
		running += activities[i].running
	}
	for _, m := range meters {
		for slot := range m.processes {
			demands += m.processes[slot].weigh(running)
		}
	}
	var portion float64
	if running > 0 {
		portion = 1 / demands
	} else if demands > 0 {
		portion = 0.5 / demands // the card fell idle
	}
	for i, m := range meters {
		for slot := range m.processes {
			activities[i].used += m.processes[slot].charge(dt, portion)
		}
	}
	return activities
}

func (m *meter) read(reports []pages.Progress, dt time.Duration) (a activity) {
	for slot := len(m.processes); slot < len(reports); slot++ {
		p := process{quietFor: silence}
		if !m.primed {
			p.Progress = reports[slot] // what came before is not ours to charge
		}
		m.processes = append(m.processes, p)
	}
	m.processes, m.primed = m.processes[:len(reports)], true
	for slot, report := range reports {
		p := &m.processes[slot]
		p.age += m.slept
		if p.read(report, dt); p.alive() {
			a.waiting = a.waiting || p.Waiting
			a.stuck = a.stuck || p.Stuck
			if p.Running {
				a.running++
			}
		}
	}
	return a
}

func (p *process) alive() bool {
	return p.quietFor < silence
}

func (p *process) running() bool {
	return p.Running && p.alive()
}

func (p *process) read(report pages.Progress, dt time.Duration) {
	if p.quietFor += dt; report.Beat != p.Beat {
		p.quietFor = 0
	}
	if p.runningFor += dt; report.Starts != p.Starts {
		p.runningFor = 0
	}
	p.age += dt
	p.starts += int(report.Starts - p.Starts)
	// Nobody has worked for longer than has passed.
	p.reported += min(max(report.Busy-p.Busy, 0), p.age+silence-p.reported)
	p.fresh, p.Progress = report.Busy != p.Busy, report
}

// weigh sets and gives its demand. Work in short bursts leaves the rest of each
// turn to the others, until one burst has lasted through a turn of everybody's.
func (p *process) weigh(running int) float64 {
	switch {
	case !p.running() && p.seen > 0:
		p.demand /= 2 // it stopped at some moment since the last step
	case !p.running():
		p.demand = 0
	case p.burst > 0 && p.runningFor < time.Duration(running)*turn:
		p.demand = float64(max(p.burst, turn/100)) / float64(turn)
	default:
		p.demand = 1
	}
	return p.demand
}

// charge gives its GPU time for dt, of which each unit of demand got portion.
func (p *process) charge(dt time.Duration, portion float64) time.Duration {
	used := scale(dt, p.demand*portion)
	p.guessed += used
	switch {
	case p.running():
		if p.seen += dt; p.fresh && p.seen >= quantum {
			used += p.settle()
		}
	case !p.alive() && p.reported == 0:
		p.seen, p.guessed = 0, 0 // it cannot report, so the guess stands
	case p.seen > 0 || p.reported > 0:
		p.seen += dt / 2
		used += p.settle()
		p.lag = 0
	}
	return used
}

// settle gives what must be added to the guess, now that the process has reported.
func (p *process) settle() time.Duration {
	if p.burst = 0; p.starts > 0 && p.reported < time.Duration(p.starts)*turn {
		p.burst = p.reported / time.Duration(p.starts)
	}
	unseen := p.reported - p.seen - p.lag
	part := float64(p.guessed) / float64(max(p.seen, 1))
	if p.guessed == 0 {
		part = 1 // it came and went between two steps
	}
	// Timestamps are exact for work that had the card to itself, or that fitted in its turns.
	got := p.reported
	if part < 1 && p.burst == 0 {
		got = min(got, p.guessed+scale(max(unseen, 0), part))
	}
	correction := got - p.guessed
	p.unsettled, p.lag = unsettled{}, min(max(-unseen, 0), jitter)
	return correction
}
