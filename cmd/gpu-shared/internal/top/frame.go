// Package top draws a node's cards and tenants as bars, and keeps them up to date.
package top

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// A row has a name and a user, a bar, and the rest. The first two share what the terminal has to spare.
	minName, maxName = 12, 32
	userWidth        = 7
	minBar, maxBar   = 6, 50
	restWidth        = 54
	recentKills      = 5
	firstWaiters     = 5
)

// Orders are the ways to sort a card's tenants.
var Orders = []string{"age", "memory", "time", "user", "name"}

// ANSI's codes for the looks that we use.
const (
	bold   = "1"
	dim    = "2"
	red    = "31"
	green  = "32"
	yellow = "33"
)

// sample is what the daemon said at one time.
type sample struct {
	at     time.Time
	status client.Status
	kills  []client.Event
}

// frame is a screenful in the making.
type frame struct {
	// height is 0 where there is no screen to fit.
	width, height int
	colour        bool
	order         int // in Orders
	lines         []string
}

// draw gives the lines for a sample. GPU time is what each tenant got since the one before.
func (f frame) draw(before, now sample) []string {
	s := now.status
	f.line(bold, "%s  driver %s  shares %d  waiting %d  largest fit %v", now.at.Format(time.TimeOnly), s.Driver, len(s.Shares), len(s.Queue), s.LargestFit)
	if s.Parking != (client.HostMemory{}) {
		f.line(dim, "parked tenants hold %v of %v host memory", s.Parking.Used, s.Parking.Limit)
	}
	top := len(f.lines)
	earlier := map[share.ID]client.ShareStatus{}
	for _, old := range before.status.Shares {
		earlier[old.ID] = old
	}
	for _, g := range s.GPUs {
		var tenants []tenant
		for _, s := range s.Shares {
			if i := s.Index(g.UUID); i >= 0 && !describe.IsUnused(s, i) {
				tenants = append(tenants, newTenant(s, earlier[s.ID], i, now.at.Sub(before.at)))
			}
		}
		f.card(g, tenants)
	}
	f.table("Users", describe.Users(s, maxName))
	queue := describe.Queue(s.Queue, now.at, maxName)
	f.table("Queue", queue)
	if f.height > 0 && len(f.lines) >= f.height {
		f.lines = slices.Insert(f.lines, top, f.overview(s, queue)...)
	}
	if len(now.kills) > 0 {
		f.line("", "")
		f.line(bold, "Recent kills")
	}
	for _, e := range slices.Backward(now.kills[max(0, len(now.kills)-recentKills):]) {
		f.line(red, "  %s  %s: pid %d (%s), at %v of %v", e.Time.Local().Format(time.DateTime),
			describe.Name(e.Owner, 20), e.Process.PID, describe.Text(e.Process.Command, 20), e.Use, e.Cap)
	}
	return f.lines
}

// overview gives a line for each card, and the front of the queue. It goes first when the whole does not fit the screen.
func (f frame) overview(s client.Status, queue [][]string) []string {
	f.lines = nil
	for _, g := range s.GPUs {
		used, tail := g.Others, fmt.Sprint(" free ", g.Free)
		for _, t := range s.Shares {
			if i := t.Index(g.UUID); i >= 0 {
				used += t.Use[i].Memory
			}
		}
		if g.Problem != "" {
			tail = " " + describe.Closed(g)
		} else if n := len(g.Utilisation); n > 0 {
			tail += fmt.Sprintf("  busy %.0f%%", float64(g.Utilisation[n-1]))
		}
		const columns = minName + 1 + userWidth
		f.row(text.Pad(text.Cut(fmt.Sprint(g.Index, " ", devices.Short(g.Name)), columns), columns), used, g.Usable, tail)
	}
	if len(s.Queue) > firstWaiters {
		f.table(fmt.Sprintf("Queue, the first %d of %d", firstWaiters, len(s.Queue)), queue[:1+firstWaiters])
	} else {
		f.table("Queue", queue)
	}
	return f.lines
}

// tenant is a share on one card.
type tenant struct {
	client.ShareStatus
	part share.GPU
	use  client.Use
	// got and delayed are parts of the time since the last sample, or -1 if there is none.
	got, delayed float64
}

func newTenant(now, before client.ShareStatus, i int, elapsed time.Duration) tenant {
	t := tenant{now, now.GPUs[i], now.Use[i], -1, -1}
	rate := func(seconds float64) float64 { return min(max(seconds/elapsed.Seconds(), 0), 1) } // a crash of the daemon sets the count back
	if before.ID != "" && elapsed > 0 && !now.Partitioned() {
		t.got, t.delayed = rate(t.use.GPUSeconds-before.Use[i].GPUSeconds), rate(t.use.HeldSeconds-before.Use[i].HeldSeconds)
	}
	return t
}

func (f *frame) compare(a, b tenant) int {
	byKey := 0
	switch Orders[f.order] {
	case "memory":
		byKey = cmp.Compare(b.use.Memory, a.use.Memory)
	case "time":
		byKey = cmp.Compare(b.got, a.got)
	case "user":
		byKey = cmp.Compare(a.User, b.User)
	case "name":
		byKey = cmp.Compare(a.Owner.Name, b.Owner.Name)
	}
	return cmp.Or(byKey, a.Created.Compare(b.Created))
}

func (f *frame) card(g client.GPUStatus, tenants []tenant) {
	f.line("", "")
	title := fmt.Sprintf("GPU %d  %s  booked %v  free %v", g.Index, strings.TrimPrefix(g.Name, "NVIDIA "), g.Booked, g.Free)
	f.line(bold, "%s%s", title, graph(g.Utilisation, f.width-text.Width(title)))
	if g.Problem != "" {
		f.line(red, "  %s", g.Problem)
	}
	for _, warning := range describe.Warnings(g) {
		f.line(yellow, "  %s", warning.Cause)
	}
	slices.SortStableFunc(tenants, f.compare)
	used := g.Others
	for _, t := range tenants {
		used += t.use.Memory
	}
	heading, nameWidth := "", min(minName+max(f.width-plainWidth, 0)/2, maxName)
	if len(tenants) > 0 {
		heading = times("TIME", "DELAY", "GUARANTEE", "LIMIT")
	}
	f.row(text.Pad("whole card", nameWidth+1+userWidth), used, g.Usable, heading)
	for _, t := range tenants {
		tail := times(part(t.got), part(t.delayed), percent(t.part.Compute), percent(t.ComputeLimit))
		if state := describe.State(t.ShareStatus); state != "" {
			tail = " (" + state + ")"
		}
		name := text.Pad(describe.Name(t.Owner, nameWidth), nameWidth) + " " + text.Pad(describe.Text(t.User, userWidth), userWidth)
		whole := t.part.Cap
		if t.Auto {
			whole = cmp.Or(t.part.Ceiling, g.Usable) // its cap is always nearly full
		}
		f.row(name, t.use.Memory, whole, tail)
		if t.part.Limit != 0 {
			f.line(dim, "    has borrowed %v, and may reach %v", t.use.Borrowed, t.part.Limit)
		}
		if p := t.Parking; p != nil && p.HostMemory > 0 {
			f.line(dim, "    holds %v of host memory", p.HostMemory)
		} else if p != nil && p.Wakes > 0 {
			f.line(dim, "    last woke in %.2fs", p.LastWakeSeconds)
		}
	}
	for _, p := range g.Outsiders {
		f.line(dim, "  %s (pid %d) of %s uses %v with no share", describe.Text(p.Command, 20), p.PID, describe.Text(p.User, 12), p.Memory)
	}
}

// graph draws as many of the last seconds as fit in so many columns, after the last one's figure.
func graph(busy []share.Percent, columns int) string {
	if len(busy) == 0 {
		return ""
	}
	steps, line := []rune("▁▂▃▄▅▆▇█"), fmt.Sprintf("  busy %3.0f%% ", float64(busy[len(busy)-1]))
	for _, b := range busy[len(busy)-min(max(columns-len(line), 0), len(busy)):] {
		line += string(steps[int(math.Round(float64(min(max(b, 0), 100))/100*float64(len(steps)-1)))])
	}
	return line
}

func (f *frame) table(title string, rows [][]string) {
	if len(rows) == 1 {
		return
	}
	f.line("", "")
	f.line(bold, "%s", title)
	rows, _ = describe.Fit(rows, f.width-2)
	for line := range strings.Lines(text.Table(rows)) {
		f.lines = append(f.lines, "  "+strings.TrimSuffix(line, "\n"))
	}
}

func times(got, delayed, guarantee, limit string) string {
	return fmt.Sprintf("%5s%6s%10s%6s", got, delayed, guarantee, limit)
}

func part(of float64) string {
	if of < 0 {
		return "-"
	}
	return fmt.Sprintf("%.0f%%", 100*of)
}

func percent(p share.Percent) string {
	if p == 0 {
		return "-"
	}
	return fmt.Sprintf("%.0f%%", float64(p))
}

// row adds a bar of use against a whole.
func (f *frame) row(name string, used, whole share.Bytes, tail string) {
	size := min(max(f.width-restWidth-text.Width(name), minBar), maxBar)
	full := float64(used) / float64(max(whole, 1))
	filled := int(math.Ceil(min(full, 1) * float64(size)))
	look := green
	if full >= 0.9 {
		look = red
	} else if full >= 0.75 {
		look = yellow
	}
	bar := strings.Repeat("|", filled)
	head, rest := "  "+name+" [", fmt.Sprintf("%*s] %9v / %-9v%s", size-filled, "", used, whole, tail)
	f.lines = append(f.lines, head+f.paint(look, bar)+strings.TrimRight(rest, " "))
}

// line adds text, and breaks it between words where it is wider than the frame.
func (f *frame) line(look, format string, args ...any) {
	for _, line := range text.Wrap(fmt.Sprintf(format, args...), f.width) {
		f.lines = append(f.lines, f.paint(look, line))
	}
}

func (f *frame) paint(look, s string) string {
	if !f.colour || s == "" {
		return s
	}
	return "\x1b[" + look + "m" + s + "\x1b[0m"
}
