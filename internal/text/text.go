// Package text keeps users' text from acting on a terminal or a log.
package text

import "strconv"

// Plain gives s as it is if it holds only printable characters, and otherwise quoted.
func Plain(s string) string {
	if quoted := strconv.Quote(s); quoted[1:len(quoted)-1] != s {
		return quoted
	}
	return s
}
