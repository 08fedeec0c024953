package pace

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/pages"
)

const (
	// A card stays with one context for about a turn while others wait, and takes switchTime to go to the next.
	turn, switchTime = time.Millisecond, 50 * time.Microsecond
	// silence is how long a report may stand still before its process counts as stopped or dead.
	silence = 50 * time.Millisecond
	// mostRefund is how late a process is believed to report the end of its work.
	mostRefund = 2 * time.Millisecond
)

// part is a tenant on one of its cards.
type part struct {
	// card is the node's index of it, and gpu the share's.
	card, gpu int
	reports   []pages.Progress
	processes []process // by slot
	primed    bool
	activity
	// spent is how much of what its ceiling lets it save up is gone. ahead is how
	// much more GPU time it has lately used than the tenant's account was charged.
	spent, ahead time.Duration
	passes       uint32
}

// activity is what a tenant's processes did on a card since the last round.
type activity struct {
	// used is GPU time. It is negative when it corrects an earlier guess.
	used time.Duration
	// running counts the processes that have work on the card, and waits their synchronisations.
	running, waits int
	// heavy means that a process has more work than fits in its turns, on the card or at the gate.
	heavy, waiting, stuck bool
	// advanced means that some work has ended.
	advanced bool
}

// process turns one process's reports into GPU time.
//
// A light process times its own work exactly. The card gives the rest of its time to the heavy ones
// in equal turns, and their timestamps count each other's turns too. So each is charged its part of that
// rest for as long as it is seen running, which is known at once, even in a long kernel.
type process struct {
	pages.Progress
	quietFor time.Duration
	// Since it was last settled: the time that has passed, and of that, how long it was seen
	// to be heavy, what it was charged for that, and what its timestamps have said.
	age, seen, guessed, reported time.Duration
}

func (p *process) alive() bool {
	return p.quietFor < silence
}

func (p *process) backlogged() bool {
	return p.Running && !p.Light && p.alive()
}

// measure adds the heavy work of all the parts on one card, which have been read. It gives the GPU
// time that they used, and what the card lost by switching between them.
func measure(parts []*part, dt time.Duration) (used, switching time.Duration) {
	rest, running, backlogged := dt, 0, 0
	for _, part := range parts {
		rest, running = rest-part.used, running+part.running
		for i := range part.processes {
			if part.processes[i].backlogged() {
				backlogged++
			}
		}
	}
	if backlogged > 0 && running > 1 {
		switches := time.Duration(running) * switchTime
		switching = scale(rest, float64(switches)/float64(switches+time.Duration(backlogged)*turn))
	}
	for _, part := range parts {
		for i := range part.processes {
			part.used += part.processes[i].guess(dt, (rest-switching)/time.Duration(max(backlogged, 1)))
		}
		used += part.used
	}
	return used, switching
}

// read takes in the reports, of which the last were read dt and then slept ago. It charges only light work.
func (t *part) read(dt, slept time.Duration) {
	for slot := len(t.processes); slot < len(t.reports); slot++ {
		p := process{quietFor: silence}
		if !t.primed {
			p.Progress = t.reports[slot] // what came before is not ours to charge
		}
		t.processes = append(t.processes, p)
	}
	t.processes, t.primed, t.activity = t.processes[:len(t.reports)], true, activity{}
	for slot, report := range t.reports {
		p := &t.processes[slot]
		if p.quietFor += dt; report.Beat != p.Beat {
			p.quietFor = 0
		}
		// Nobody has worked for longer than has passed.
		p.age += dt + slept
		light := min(max(report.LightBusy-p.LightBusy, 0), dt+slept+mostRefund)
		p.reported += min(max(report.Busy-p.Busy-light, 0), p.age+silence-p.reported)
		t.used, t.waits = t.used+light, t.waits+int(min(report.Waits-p.Waits, 1000))
		t.advanced = t.advanced || report.Busy != p.Busy
		if p.Progress = report; p.alive() {
			t.waiting, t.stuck = t.waiting || p.Waiting, t.stuck || p.Stuck
			t.heavy = t.heavy || !p.Light && (p.Running || p.Waiting)
			if p.Running {
				t.running++
			}
		}
	}
}

// guess gives the GPU time of its heavy work: its turns while that lasts, and then a correction by the timestamps.
func (p *process) guess(dt, turns time.Duration) time.Duration {
	if p.backlogged() {
		p.seen, p.guessed = p.seen+dt, p.guessed+turns
		return turns
	}
	correction := max(p.reported-p.guessed, -mostRefund)
	if p.seen > 0 && correction > 0 { // only what it ran unseen is new, and that had others' turns in it too
		correction = scale(max(p.reported-p.seen, 0), min(max(float64(p.guessed)/float64(p.seen), 0), 1))
	}
	p.age, p.seen, p.guessed, p.reported = 0, 0, 0, 0
	return correction
}
