package describe

import (
	"slices"

	"gpu-shared.io/gpu-shared/internal/text"
)

var (
	// usual is what a column holds when it says nothing, besides a dash.
	usual = map[string]string{"PRIORITY": "normal", "OTHERS": "0"}
	// expendable columns go when a table is too wide, from the first on.
	expendable = []string{"THROTTLED", "PROCS", "KIND", "LAST WAKE", "PARKS", "GPU TIME", "PEAK", "BUSY", "LIMIT", "GUARANTEE", "PRIORITY", "BORROWED", "PARK AFTER"}
	// names are the columns of users' text, which may be cut.
	names = []string{"NAME", "USER", "COMMAND", "WAITS FOR"}
)

// Fit gives a table that is at most so many columns wide, and reports whether that cost a column which said something.
// It cuts no figure. An id may become a prefix, which every command takes in its place.
func Fit(rows [][]string, width int) (_ [][]string, lost bool) {
	t := table(slices.Clone(rows))
	for _, heading := range rows[0] {
		if t.isAll(heading, "-") || t.isAll(heading, usual[heading]) {
			t.drop(heading)
		}
	}
	cutNames := func(columns int) {
		for _, heading := range names {
			t.change(heading, func(cell string) string { return text.Cut(cell, columns) })
		}
	}
	if t.width() > width && t.isAll("ENFORCED BY", "library, watchdog") {
		lost = t.drop("ENFORCED BY")
	}
	if t.width() > width {
		cutNames(20)
		for _, heading := range []string{"SHARE", "ID"} {
			t.change(heading, func(id string) string { return id[:min(len(id), 6)] })
		}
	}
	for _, heading := range expendable {
		lost = t.width() > width && t.drop(heading) || lost
	}
	for _, last := range []string{"TIME LEFT", "WAITED", "USED", ""} {
		for columns := 19; columns >= 8 && t.width() > width; columns-- {
			cutNames(columns)
		}
		lost = t.width() > width && t.drop(last) || lost
	}
	return t, lost
}

// table has its headings in the first row. Its methods replace rows, and never write to one.
type table [][]string

func (t table) isAll(heading, value string) bool {
	i := slices.Index(t[0], heading)
	return i >= 0 && !slices.ContainsFunc(t[1:], func(row []string) bool { return row[i] != value })
}

func (t table) drop(heading string) (found bool) {
	i := slices.Index(t[0], heading)
	for j := 0; i >= 0 && j < len(t); j++ {
		t[j] = slices.Concat(t[j][:i], t[j][i+1:])
	}
	return i >= 0
}

func (t table) change(heading string, f func(string) string) {
	for i, j := slices.Index(t[0], heading), 1; i >= 0 && j < len(t); j++ {
		t[j] = slices.Concat(t[j][:i], []string{f(t[j][i])}, t[j][i+1:])
	}
}

func (t table) width() int {
	const gap = 2
	width := -gap
	for i := range t[0] {
		widest := 0
		for _, row := range t {
			widest = max(widest, text.Width(row[i]))
		}
		width += widest + gap
	}
	return width
}
