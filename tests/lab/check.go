package lab

import (
	"strconv"
	"strings"
	"testing"
)

// Slow keeps a test out of `make test-quick`.
func Slow(t TB) {
	t.Helper()
	if testing.Short() {
		t.Skipf("left to `make test`")
	}
}

// CheckHas fails the test for each of words that text lacks.
func CheckHas(t TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is missing from:\n%s", word, text)
		}
	}
}

// AwaitHas is CheckHas for the output of a process that still runs, which may yet be on its way.
func AwaitHas(t TB, output func() string, words ...string) {
	t.Helper()
	for _, word := range words {
		Await(t, strconv.Quote(word)+" in the output", func() bool { return strings.Contains(output(), word) })
	}
}
