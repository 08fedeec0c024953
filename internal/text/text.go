// Package text keeps users' text from acting on a terminal or a log.
package text

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Plain gives s as it is if it holds only printable characters, and otherwise quoted.
func Plain(s string) string {
	if quoted := strconv.Quote(s); quoted[1:len(quoted)-1] != s {
		return quoted
	}
	return s
}

// Line is Plain for a sentence, which may hold quotes and backslashes of its own.
func Line(s string) string {
	if !utf8.ValidString(s) || strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}

// Command gives the start of a command line, with quotes where its words would run together.
func Command(args []string) string {
	const most = 256
	line := ""
	for i := 0; i < len(args) && len(line) < most; i++ {
		word := args[i][:min(len(args[i]), most)]
		if word == "" || strings.ContainsAny(word, " '") {
			word = strconv.Quote(word)
		} else {
			word = Plain(word)
		}
		line += " " + word
	}
	return strings.TrimPrefix(line, " ")
}
