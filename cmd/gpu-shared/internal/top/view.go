package top

import (
	"fmt"
	"math"
	"regexp"
	"slices"
)

// view is what the user has chosen with the keys.
type view struct {
	order  int // in Orders
	scroll int
}

var key = regexp.MustCompile(`(?s)\x1b[\[O][0-9;]*[A-Z~]|.`)

// press reports false for a key that quits. A raw terminal passes Ctrl-C and Ctrl-D on as they are.
func (v *view) press(typed string, height int) bool {
	page := max(height-2, 1)
	for _, k := range key.FindAllString(typed, -1) {
		switch k {
		case "q", "Q", "\x03", "\x04":
			return false
		case "s":
			v.order = (v.order + 1) % len(Orders)
		case "j", "\x1b[B", "\x1bOB":
			v.scroll++
		case "k", "\x1b[A", "\x1bOA":
			v.scroll--
		case " ", "\x1b[6~":
			v.scroll += page
		case "b", "\x1b[5~":
			v.scroll -= page
		case "g", "\x1b[H", "\x1bOH", "\x1b[1~":
			v.scroll = 0
		case "G", "\x1b[F", "\x1bOF", "\x1b[4~":
			v.scroll = math.MaxInt32
		}
	}
	return true
}

// window gives the lines that fit on the screen: the first, as many of the rest as there is room for, and the keys.
func (v *view) window(lines []string, height int) []string {
	body, room := lines[1:], max(height-2, 1)
	v.scroll = max(min(v.scroll, len(body)-room), 0)
	shown := body[v.scroll:min(v.scroll+room, len(body))]
	help := fmt.Sprintf("q quits   s sorts (now by %s)", Orders[v.order])
	if len(shown) < len(body) {
		help += fmt.Sprintf("   arrows scroll (lines %d-%d of %d)", v.scroll+1, v.scroll+len(shown), len(body))
	}
	return slices.Concat(lines[:1], shown, []string{help})
}
