package admit

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func part(card int, gib share.Bytes) []share.GPU {
	return []share.GPU{{UUID: fmt.Sprint("GPU-a", card), Cap: gib * share.GiB}}
}

func TestMakeRoom(t *testing.T) {
	idle := []Idle{{"a", part(1, 2), 2 * share.GiB}, {"b", part(0, 2), share.GiB}, {"c", part(0, 8), 8 * share.GiB}, {"d", part(0, 4), share.GiB}}
	start := func(keys string) Need { return ToStart(client.Ask{Request: request(t, keys)}, Total{}, Policy{}) }
	for name, c := range map[string]struct {
		needs []Need
		host  share.Bytes
		want  string
	}{
		"it fits already":           {[]Need{start("memory=1Gi")}, 64, "[] [true]"},
		"it would never fit":        {[]Need{start("memory=16Gi")}, 64, "[] [false]"},
		"the longest idle":          {[]Need{start("memory=3Gi")}, 64, "[a] [true]"},
		"none that could stay":      {[]Need{start("memory=9Gi")}, 64, "[c] [true]"},
		"within host memory":        {[]Need{start("memory=7Gi")}, 4, "[b d] [true]"},
		"too much together":         {[]Need{start("memory=11Gi")}, 8, "[] [false]"},
		"a wake is on its own card": {[]Need{ToWake(part(0, 3))}, 64, "[b] [true]"},
		"room is not counted twice": {[]Need{ToWake(part(0, 3)), start("memory=3Gi"), start("memory=3Gi")}, 64, "[b a c] [true true true]"},
		"a wake keeps its card":     {[]Need{ToWake(part(1, 12)), start("memory=1Gi devices=1")}, 64, "[] [false false]"},
	} {
		park, fits := MakeRoom(cardsWith(15, 15), c.needs, idle, c.host*share.GiB)
		var ids []share.ID
		for _, t := range park {
			ids = append(ids, t.ID)
		}
		if got := fmt.Sprint(ids, fits); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

// notebookDay plays a day in steps of a second, and gives how long each task waited to start. A notebook
// books 4Gi and holds 3Gi. Its tasks have a median of 2 minutes, and its gaps 5 minutes; it is idle for 80% of the time.
func notebookDay(count int) (waits []float64, working float64) {
	const day, parkAfter, parkTime, wakeTime = 86400, 60, 2, 1 // the driver's 1.6 s and 0.6 s, rounded up
	type notebook struct {
		state               client.State
		until, since, ready int // the end of its task or gap; its last task's end, or its call; the end of its move
		busy, called        bool
	}
	random := rand.New(rand.NewPCG(1, 1))
	logNormal := func(median, mean float64) int {
		return 1 + int(median*math.Exp(random.NormFloat64()*math.Sqrt(2*math.Log(mean/median))))
	}
	notebooks := make([]*notebook, count)
	for i := range notebooks {
		notebooks[i] = &notebook{state: client.StateParked, until: logNormal(300, 720)}
	}
	for now := range day {
		var line, resting []*notebook
		var booked, leaving share.Bytes
		for _, n := range notebooks {
			if now >= n.ready && n.state == client.StateParking {
				n.state = client.StateParked
			} else if now >= n.ready && n.state == client.StateWaking {
				n.state = client.StateRunning
			}
			if now >= n.until && n.busy {
				n.busy, n.since, n.until = false, now, now+logNormal(300, 720)
			} else if now >= n.until && !n.called {
				n.called, n.since = true, now
			}
			if n.called && n.state == client.StateRunning {
				waits, n.called, n.busy, n.until = append(waits, float64(now-n.since)), false, true, now+logNormal(120, 180)
			}
			switch {
			case n.busy:
				working += 1 / float64(day*count)
			case n.state == client.StateParked && n.called:
				line = append(line, n)
			case n.state == client.StateParking:
				leaving += 4
			case n.state == client.StateRunning && now-n.since >= parkAfter:
				resting = append(resting, n)
			}
			if n.state != client.StateParked {
				booked += 4
			}
		}
		byAge := func(a, b *notebook) int { return a.since - b.since }
		slices.SortFunc(line, byAge)
		slices.SortFunc(resting, byAge)
		var idle []Idle
		for i := range resting {
			idle = append(idle, Idle{share.ID(rune(i)), part(0, 4), 3 * share.GiB})
		}
		needs := slices.Repeat([]Need{ToWake(part(0, 4))}, len(line))
		_, fits := MakeRoom(cardsWith(booked), needs, nil, 0)
		for i, n := range line {
			if fits[i] {
				n.state, n.ready = client.StateWaking, now+wakeTime
			}
		}
		park, _ := MakeRoom(cardsWith(booked-leaving), needs, idle, 64*share.GiB)
		for _, t := range park {
			resting[t.ID[0]].state, resting[t.ID[0]].ready = client.StateParking, now+parkTime
		}
	}
	slices.Sort(waits)
	return waits, working
}

// BenchmarkNotebooks sets more and more notebooks on a card whose fixed shares hold four.
func BenchmarkNotebooks(b *testing.B) {
	_, fixed := notebookDay(4)
	for _, count := range []int{4, 7, 8, 12, 16} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				waits, working := notebookDay(count)
				b.ReportMetric(working*float64(count)/(4*fixed), "x-work")
				b.ReportMetric(100*(1-working), "%-idle")
				for _, p := range []int{50, 95, 99} {
					b.ReportMetric(waits[len(waits)*p/100], fmt.Sprint("p", p, "-s"))
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
