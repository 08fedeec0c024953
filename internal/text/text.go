// Package text keeps users' text from acting on a terminal or a log.
package text

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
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

// JSON gives encoded JSON with the characters escaped that encoding/json leaves raw, and a terminal would act on.
func JSON(encoded []byte) []byte {
	var out []byte
	for {
		i := slices.IndexFunc(encoded, func(b byte) bool { return b >= unicode.MaxASCII })
		if i < 0 && out == nil {
			return encoded
		} else if i < 0 {
			return append(out, encoded...)
		}
		r, size := utf8.DecodeRune(encoded[i:])
		if out = append(out, encoded[:i]...); unicode.IsPrint(r) {
			out = utf8.AppendRune(out, r)
		} else {
			for _, unit := range utf16.AppendRune(nil, r) {
				out = fmt.Appendf(out, `\u%04x`, unit)
			}
		}
		encoded = encoded[i+size:]
	}
}
