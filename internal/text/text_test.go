package text

import (
	"strings"
	"testing"
)

func TestOnlyPrintableTextComesOut(t *testing.T) {
	for in, want := range map[string][2]string{
		"train 訓練":  {"train 訓練", "train 訓練"},
		`say "hi"`:  {`"say \"hi\""`, `say "hi"`},
		"a\x1b[2J":  {`"a\x1b[2J"`, `"a\x1b[2J"`},
		"a\u202eb":  {`"a\u202eb"`, `"a\u202eb"`},
		"bad\x9b2J": {`"bad\x9b2J"`, `"bad\x9b2J"`},
	} {
		if got := [2]string{Plain(in), Line(in)}; got != want {
			t.Errorf("%q gives %q, want %q", in, got, want)
		}
	}
}

func TestCutKeepsBothEndsWithinTheColumns(t *testing.T) {
	for in, want := range map[string]string{
		"0123456789":                  "0123456789",
		"0123456789a":                 "0123~6789a",
		strings.Repeat("訓", 341):      "訓訓~訓訓",
		"a" + strings.Repeat("訓", 9):  "a訓~訓訓訓",
		strings.Repeat("e\u0301", 10): strings.Repeat("e\u0301", 10),
	} {
		if got := Cut(in, 10); got != want || Width(got) > 10 {
			t.Errorf("%.40q is cut to %q, want %q", in, got, want)
		}
	}
}

func TestAnEmojiIsMeasuredAndCutWhole(t *testing.T) {
	for _, emoji := range []string{"👩\u200d🔬", "👍🏽", "🇳🇴"} {
		got, want := Cut(strings.Repeat(emoji, 9), 6), emoji+"~"+emoji
		if got != want || Width(emoji) != 2 {
			t.Errorf("%q takes %d columns, and is cut to %q", emoji, Width(emoji), got)
		}
	}
}

func TestTableLinesUpWideCharacters(t *testing.T) {
	if got, want := Table([][]string{{"NAME", "CAP"}, {"訓練場", "4Gi"}}), "NAME    CAP\n訓練場  4Gi\n"; got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}
