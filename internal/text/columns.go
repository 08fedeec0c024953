package text

import (
	"strings"

	"github.com/mattn/go-runewidth"
)

// terminal ignores the locale, so that a table is the same for every reader.
var terminal = runewidth.Condition{StrictEmojiNeutral: true}

// Width gives the columns that printable text takes on a terminal.
func Width(s string) int {
	return terminal.StringWidth(s)
}

// Cut fits printable text into so many columns. It puts ~ in place of the middle,
// because the end of a long name is what tells a pod from its replicas.
func Cut(s string, columns int) string {
	if Width(s) <= columns {
		return s
	}
	head := terminal.Truncate(s, (columns-1)/2, "")
	return head + terminal.TruncatePrefix(s[len(head):], columns-Width(head), "~")
}

// Pad adds spaces until s takes so many columns.
func Pad(s string, columns int) string {
	return terminal.FillRight(s, columns)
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

// Wrap breaks a line between words where it is wider than so many columns, and indents what follows.
func Wrap(s string, columns int) (lines []string) {
	line := ""
	for word := range strings.SplitAfterSeq(s, " ") {
		if strings.TrimSpace(line) != "" && Width(line+strings.TrimRight(word, " ")) > columns {
			lines, line = append(lines, strings.TrimRight(line, " ")), "    "
		}
		line += word
	}
	return append(lines, line)
}
