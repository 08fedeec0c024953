package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// historyReport keeps only what it will show, however long the history is.
type historyReport struct {
	since  time.Time
	count  int
	latest [][]byte // a ring
	totals map[string]*userTotal
}

type userTotal struct {
	shares, killed int
	// The last two are in byte-seconds.
	waited, gpuTime, booked, atPeak float64
	byModel                         []modelTotal
}

type modelTotal struct {
	model           string
	gpuTime, booked float64
}

func (t *userTotal) addModel(m modelTotal) {
	if m == (modelTotal{}) { // an auto share that used no card
		return
	}
	for i := range t.byModel {
		if sum := &t.byModel[i]; sum.model == m.model {
			sum.gpuTime, sum.booked = sum.gpuTime+m.gpuTime, sum.booked+m.booked
			return
		}
	}
	t.byModel = append(t.byModel, m)
}

func (h *historyReport) add(r *history.Record, line []byte) {
	if len(h.latest) > 0 {
		slot := &h.latest[h.count%len(h.latest)]
		*slot = append((*slot)[:0], line...)
	}
	h.count++
	t := h.totals[r.User]
	if t == nil {
		t = new(userTotal)
		h.totals[r.User] = t
	}
	t.shares++
	if r.Kills > 0 || r.End == history.Killed {
		t.killed++
	}
	t.waited += r.WaitSeconds
	t.gpuTime += r.GPUSeconds
	t.booked += r.Booked()
	t.atPeak += r.Booked() * float64(r.Peak) / float64(max(r.Cap, 1))
	if r.Model != history.Mixed {
		t.addModel(modelTotal{r.Model, r.GPUSeconds, r.Booked()})
		return
	}
	for _, c := range r.Cards {
		t.addModel(modelTotal{c.Model, c.GPUSeconds, c.ByteSeconds})
	}
}

// last gives the latest lines, oldest first.
func (h *historyReport) last() (lines [][]byte) {
	for i := max(h.count-len(h.latest), 0); i < h.count; i++ {
		lines = append(lines, h.latest[i%len(h.latest)])
	}
	return lines
}

func (h *historyReport) write(w io.Writer) {
	period := ""
	if !h.since.IsZero() {
		period = " since " + h.since.Format(time.DateTime)
	}
	if h.count == 0 {
		fmt.Fprintf(w, "No share has ended%s.\n", cmp.Or(period, " yet"))
		return
	}
	rows, hints := [][]string{{"ENDED", "USER", "NAME", "GPUS", "WAITED", "RAN", "CAP", "PEAK", "GPU TIME", "END", "COMMAND OR IMAGE"}}, []string{}
	for _, line := range h.last() {
		var r history.Record
		_ = json.Unmarshal(line, &r) // a field that a later release has changed stays empty
		name, end := describe.Text(r.Name, nameColumns), text.Plain(string(r.End))
		size := r.Cap.String()
		if r.Limit != 0 {
			size += fmt.Sprintf(" (borrowed %v, limit %v)", r.Borrowed, r.Limit)
		}
		ran := seconds(r.Seconds)
		if r.Parks > 0 {
			ran += fmt.Sprintf(" (parked %s with %v, waking %s)", seconds(r.ParkedSeconds), r.HostMemory, seconds(r.WakeSeconds))
		}
		if r.End == history.Exited && r.ExitStatus != nil {
			end = fmt.Sprint(end, " ", *r.ExitStatus)
		}
		if r.Kills > 0 && r.End != history.Killed {
			end += fmt.Sprintf(" (%d killed)", r.Kills)
		}
		rows = append(rows, row(r.Ended.Local().Format(time.DateTime), describe.Text(r.User, nameColumns), name, cardsOf(&r), seconds(r.WaitSeconds), ran,
			size, r.Peak, seconds(r.GPUSeconds), end, text.Cut(text.Line(cmp.Or(r.Image, r.Command)), nameColumns)))
		if hint := fmt.Sprintf("%s asked for %v and used far less; memory=%v would have been enough.\n", name, r.Cap, r.Enough); r.Enough > 0 && !slices.Contains(hints, hint) {
			hints = append(hints, hint)
		}
	}
	if len(rows) > 1 {
		fmt.Fprintln(w, text.Table(rows))
	}
	if len(hints) > 0 {
		fmt.Fprintln(w, strings.Join(hints, ""))
	}
	rows = [][]string{{"USER", "SHARES", "KILLED", "WAITED", "GPU TIME", "BOOKED", "PEAK/CAP"}}
	for _, name := range slices.Sorted(maps.Keys(h.totals)) {
		t := h.totals[name]
		rows = append(rows, row(describe.Text(name, nameColumns), t.shares, t.killed, seconds(t.waited), seconds(t.gpuTime),
			giHours(t.booked), fmt.Sprintf("%.0f%%", 100*t.atPeak/max(t.booked, 1))))
	}
	fmt.Fprintf(w, "Totals of all %d shares%s:\n%s", h.count, period, text.Table(rows))
	fmt.Fprintf(w, "\nBy model:\n%s", text.Table(h.modelRows()))
}

// modelRows gives each model's total, and then each user's part of it.
func (h *historyReport) modelRows() [][]string {
	var all userTotal
	parts := map[string][][]string{}
	cells := func(user string, m modelTotal) []string {
		return row(cmp.Or(text.Plain(m.model), "unknown"), user, seconds(m.gpuTime), giHours(m.booked))
	}
	for _, name := range slices.Sorted(maps.Keys(h.totals)) {
		for _, m := range h.totals[name].byModel {
			all.addModel(m)
			parts[m.model] = append(parts[m.model], cells(describe.Text(name, nameColumns), m))
		}
	}
	rows := [][]string{{"MODEL", "USER", "GPU TIME", "BOOKED"}}
	for _, m := range slices.SortedFunc(slices.Values(all.byModel), func(a, b modelTotal) int { return cmp.Compare(a.model, b.model) }) {
		rows = append(append(rows, cells("(all)", m)), parts[m.model]...)
	}
	return rows
}

func giHours(byteSeconds float64) string {
	return fmt.Sprintf("%.1f Gi-hours", byteSeconds/float64(share.GiB)/time.Hour.Seconds())
}

// cardsOf gives a share's cards as "0,1 (Tesla T4)".
func cardsOf(r *history.Record) string {
	var indexes []string
	for _, c := range r.Cards {
		if c.Index < 0 {
			indexes = append(indexes, "?")
		} else {
			indexes = append(indexes, fmt.Sprint(c.Index))
		}
	}
	if r.Model == "" {
		return "-"
	}
	return fmt.Sprintf("%s (%s)", strings.Join(indexes, ","), text.Plain(r.Model))
}
