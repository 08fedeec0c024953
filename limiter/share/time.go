package share

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
)

// Forever is a time with no end.
const Forever time.Duration = math.MaxInt64

const day = 24 * time.Hour

// ParseTime reads a time such as "90m", "2d" or "1d 12h".
func ParseTime(s string) (time.Duration, error) {
	const longest = 3650 * day
	s = strings.ToLower(strings.Join(strings.Fields(s), ""))
	days, rest, hasDays := strings.Cut(s, "d")
	if !hasDays {
		days, rest = "0", s
	} else if rest == "" {
		rest = "0"
	}
	asHours, errDays := time.ParseDuration(days + "h")
	more, errRest := time.ParseDuration(rest)
	if errDays != nil || errRest != nil || strings.Trim(days, ".0123456789") != "" || more < 0 {
		return 0, errors.New("write a time with the units s, m, h or d, like 90m, 1h30m or 2d")
	}
	if hasDays && (asHours > longest/24 || more > longest) {
		return 0, errors.New("the longest time is 3650d")
	}
	return 24*asHours + more, nil
}

// FormatTime writes a time to the second, as ParseTime reads it.
func FormatTime(d time.Duration) string {
	if d == Forever {
		return "none"
	}
	text := ""
	d = d.Round(time.Second)
	for i, unit := range []time.Duration{day, time.Hour, time.Minute, time.Second} {
		if d >= unit {
			text, d = fmt.Sprintf("%s%d%c", text, d/unit, "dhms"[i]), d%unit
		}
	}
	if text == "" {
		return "0s"
	}
	return text
}

func parseWait(s string) (*time.Duration, error) {
	if strings.EqualFold(s, "forever") {
		return new(Forever), nil
	}
	wait, err := ParseTime(s)
	if err != nil {
		return nil, fmt.Errorf("%w; or 0; or forever", err)
	}
	return &wait, nil
}

func parseParkAfter(s string) (time.Duration, error) {
	return parseTimeOr("never", s)
}

func parseTimeLimit(s string) (time.Duration, error) {
	return parseTimeOr("none", s)
}

// parseTimeOr reads a time of a second or more, or the word that turns a feature off.
func parseTimeOr(off, s string) (time.Duration, error) {
	if strings.EqualFold(s, off) || strings.EqualFold(s, "forever") {
		return Forever, nil
	}
	d, err := ParseTime(s)
	if err == nil && d < time.Second {
		err = errors.New("write a time of 1s or more")
	}
	if err != nil {
		return 0, fmt.Errorf("%w; or %s", err, off)
	}
	return d, nil
}
