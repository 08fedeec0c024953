package lab

import (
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
