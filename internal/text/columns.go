package text

import (
	"strings"
	"unicode"

	"golang.org/x/text/width"
)

// Width gives the columns that printable text takes on a terminal.
func Width(s string) (columns int) {
	for _, r := range s {
		columns += runeWidth(r)
	}
	return columns
}

func runeWidth(r rune) int {
	const asEmoji = '\ufe0f' // widens the character before it
	switch kind := width.LookupRune(r).Kind(); {
	case r != asEmoji && unicode.In(r, unicode.Mn, unicode.Me):
		return 0
	case kind == width.EastAsianWide || kind == width.EastAsianFullwidth:
		return 2
	default:
		return 1
	}
}

// Cut fits printable text into so many columns. It puts ~ in place of the middle,
// because the end of a long name is what tells a pod from its replicas.
func Cut(s string, columns int) string {
	if Width(s) <= columns {
		return s
	}
	runes := []rune(s)
	head, tail, room := 0, len(runes), columns-len("~")
	for ; room-runeWidth(runes[head]) >= columns/2; head++ {
		room -= runeWidth(runes[head])
	}
	for ; room >= runeWidth(runes[tail-1]); tail-- {
		room -= runeWidth(runes[tail-1])
	}
	return string(runes[:head]) + "~" + string(runes[tail:])
}

// Pad adds spaces until s takes so many columns.
func Pad(s string, columns int) string {
	return s + strings.Repeat(" ", max(columns-Width(s), 0))
}

// Table lines up rows of equal length. text/tabwriter would count a wide character as one column.
func Table(rows [][]string) string {
	widths := map[int]int{}
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], Width(cell))
		}
	}
	var table strings.Builder
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			table.WriteString(Pad(cell, widths[i]+2))
		}
		table.WriteString(row[len(row)-1] + "\n")
	}
	return table.String()
}
