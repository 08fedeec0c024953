package schedule

import (
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// ending is a part of a card that a time limit will free.
type ending struct {
	at   time.Time
	part share.GPU
}

// endOf gives when a request would reach its time limit if it started now, or zero if that is not known.
// A tenant that may be parked has no known end, as its clock stops meanwhile.
func (p *planner) endOf(w *Waiter) time.Time {
	r := &w.Ask.Request
	if r.TimeLimit == 0 || r.TimeLimit == share.Forever || r.ParkAfter != 0 {
		return time.Time{}
	}
	return p.Now.Add(r.TimeLimit)
}

func (p *planner) endsBy(w *Waiter, until time.Time) bool {
	end := p.endOf(w)
	return !end.IsZero() && !end.After(until)
}

func (p *planner) noteEnding(gpus []share.GPU, at time.Time) {
	if !at.IsZero() {
		p.onCards(gpus, func(card, j int) { p.endings[card] = append(p.endings[card], ending{at, gpus[j]}) })
	}
}

// roomBy gives those places in a request's reach at which time limits make its room soonest, and when. It gives nil if they make too little.
func (p *planner) roomBy(w *Waiter, places []int) ([]int, time.Time) {
	if len(places) < w.reach.Count {
		return nil, time.Time{}
	}
	type opening struct {
		place int
		at    time.Time
	}
	var openings []opening
	for _, j := range places {
		if at := p.cardBy(w.reach.Cards[j], w.reach.Parts[j]); !at.IsZero() {
			openings = append(openings, opening{j, at})
		}
	}
	slices.SortStableFunc(openings, func(a, b opening) int { return a.at.Compare(b.at) })
	byModel := map[string][]int{}
	for _, o := range openings {
		model := ""
		if w.reach.OneModel {
			model = p.soon[w.reach.Cards[o.place]].Model
		}
		if byModel[model] = append(byModel[model], o.place); len(byModel[model]) == w.reach.Count {
			return byModel[model], o.at
		}
	}
	return nil, time.Time{}
}

// cardBy is roomBy for one card. It counts on nothing that a parked tenant may come back for.
func (p *planner) cardBy(card int, part share.GPU) time.Time {
	c := p.soon[card]
	if c.MIG != nil {
		return time.Time{}
	}
	c.Waking, c.WakingCompute = 0, 0
	for i := range p.Shares {
		if s := &p.Shares[i]; (s.Parked || s.Leaving) && s.Index(c.UUID) >= 0 {
			c.Book(s.GPUs[s.Index(c.UUID)])
		}
	}
	fits := func(c *admit.Card) bool { return part.Cap <= c.Balance() && c.Guarantees(part.Compute) }
	at := p.Now
	slices.SortFunc(p.endings[card], func(a, b ending) int { return a.at.Compare(b.at) })
	for _, e := range p.endings[card] {
		if fits(&c) {
			break
		}
		if c.Booked, c.Compute = c.Booked-e.part.Cap, c.Compute-e.part.Compute; e.at.After(at) {
			at = e.at
		}
	}
	if !fits(&c) {
		return time.Time{}
	}
	return at
}
