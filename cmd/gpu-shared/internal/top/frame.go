// Package top draws a node's cards and tenants as bars, and keeps them up to date.
package top

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	nameWidth = 20
	// textWidth is what a row takes without its bar.
	textWidth      = 70
	minBar, maxBar = 10, 50
	recentKills    = 5
)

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
	width  int
	colour bool
	lines  []string
}

// draw gives the lines for a sample. GPU time is what each tenant got since the one before.
func draw(before, now sample, width int, colour bool) []string {
	f := &frame{width: width, colour: colour}
	s := now.status
	f.line(bold, "%s  driver %s  shares %d  largest fit %v", now.at.Format(time.TimeOnly), s.Driver, len(s.Shares), s.LargestFit)
	for _, g := range s.GPUs {
		f.card(g, before, now)
	}
	if len(now.kills) > 0 {
		f.line("", "")
		f.line(bold, "Recent kills")
	}
	for _, e := range slices.Backward(now.kills[max(0, len(now.kills)-recentKills):]) {
		f.line(red, "  %s  %s: pid %d (%s), at %v of %v", e.Time.Local().Format(time.DateTime),
			describe.Name(e.Owner, nameWidth), e.Process.PID, describe.Command(e.Process, nameWidth), e.Use, e.Cap)
	}
	return f.lines
}

func (f *frame) card(g client.GPUStatus, before, now sample) {
	f.line("", "")
	f.line(bold, "GPU %d  %s  booked %v  free %v", g.Index, g.Name, g.Booked, g.Free)
	if g.Problem != "" {
		f.line(red, "  %s", g.Problem)
	}
	for _, warning := range describe.Warnings(g) {
		f.line(yellow, "  %s", warning.Cause)
	}
	tenants := slices.DeleteFunc(slices.Clone(now.status.Shares), func(s client.ShareStatus) bool { return s.Index(g.UUID) < 0 })
	slices.SortStableFunc(tenants, func(a, b client.ShareStatus) int { return a.Created.Compare(b.Created) })
	used := g.Others
	for _, s := range tenants {
		used += s.Use[s.Index(g.UUID)].Memory
	}
	heading := ""
	if len(tenants) > 0 {
		heading = times("TIME", "GUARANTEE", "LIMIT")
	}
	f.row("whole card", used, g.Usable, heading)
	for _, s := range tenants {
		i := s.Index(g.UUID)
		got := "-"
		if j := slices.IndexFunc(before.status.Shares, func(old client.ShareStatus) bool { return old.ID == s.ID }); j >= 0 && s.Use[i].GPUSeconds > 0 {
			rate := (s.Use[i].GPUSeconds - before.status.Shares[j].Use[i].GPUSeconds) / now.at.Sub(before.at).Seconds()
			got = fmt.Sprintf("%.0f%%", 100*min(max(rate, 0), 1)) // a restart of the daemon sets the count back
		}
		tail := times(got, percent(s.GPUs[i].Compute), percent(s.ComputeLimit))
		if state := describe.State(s); state != "" {
			tail = " (" + state + ")"
		}
		f.row("  "+describe.Name(s.Owner, nameWidth-2), s.Use[i].Memory, s.GPUs[i].Cap, tail)
	}
	for _, p := range g.Outsiders {
		f.line(dim, "    %s (pid %d) uses %v with no share", describe.Command(p, nameWidth), p.PID, p.Memory)
	}
}

func times(got, guarantee, limit string) string {
	return fmt.Sprintf("%5s%11s%6s", got, guarantee, limit)
}

func percent(p share.Percent) string {
	if p == 0 {
		return "-"
	}
	return fmt.Sprintf("%.0f%%", float64(p))
}

// row adds a bar of use against a whole.
func (f *frame) row(name string, used, whole share.Bytes, tail string) {
	size := min(max(f.width-textWidth, minBar), maxBar)
	part := float64(used) / float64(max(whole, 1))
	filled := int(math.Ceil(min(part, 1) * float64(size)))
	look := green
	if part >= 0.9 {
		look = red
	} else if part >= 0.75 {
		look = yellow
	}
	bar := strings.Repeat("|", filled)
	head, rest := "  "+text.Pad(name, nameWidth)+" [", fmt.Sprintf("%*s] %9v / %-9v%s", size-filled, "", used, whole, tail)
	f.lines = append(f.lines, head+f.paint(look, bar)+strings.TrimRight(rest, " "))
}

// line adds text, and breaks it between words where it is wider than the frame.
func (f *frame) line(look, format string, args ...any) {
	line := ""
	for word := range strings.SplitAfterSeq(fmt.Sprintf(format, args...), " ") {
		if strings.TrimSpace(line) != "" && text.Width(line+word) > f.width {
			f.lines, line = append(f.lines, f.paint(look, strings.TrimRight(line, " "))), "    "
		}
		line += word
	}
	f.lines = append(f.lines, f.paint(look, line))
}

func (f *frame) paint(look, s string) string {
	if !f.colour || s == "" {
		return s
	}
	return "\x1b[" + look + "m" + s + "\x1b[0m"
}
