package share

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

// Bytes is an amount of GPU memory.
type Bytes int64

// Every unit is binary.
const (
	KiB Bytes = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

const (
	minSize = MiB
	maxSize = 1024 * TiB
)

var (
	sizePattern    = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?b?|(b))?$`)
	percentPattern = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\s*(%?)$`)
	units          = map[string]Bytes{"b": 1, "k": KiB, "m": MiB, "g": GiB, "t": TiB}
)

// parseBytes reads a size with a unit. Every suffix is binary, in any case.
func parseBytes(s string) (Bytes, error) {
	match := sizePattern.FindStringSubmatch(strings.ToLower(s))
	if match == nil {
		return 0, errors.New("not a size; write one like 4Gi, 512Mi or 25%")
	}
	number, unit := match[1], match[2]+match[3]
	if unit == "" {
		return 0, fmt.Errorf("a size needs a unit; write %sMi, %[1]sGi or %[1]s%%", number)
	}
	size, _ := new(big.Rat).SetString(number) // the pattern admits only decimals
	size.Mul(size, big.NewRat(int64(units[unit]), 1))
	whole := new(big.Int).Quo(size.Num(), size.Denom())
	if !whole.IsInt64() || Bytes(whole.Int64()) > maxSize {
		return 0, fmt.Errorf("no GPU is that large; the most is %v", maxSize)
	}
	if Bytes(whole.Int64()) < minSize {
		return 0, fmt.Errorf("too small; the least is %v", minSize)
	}
	return Bytes(whole.Int64()), nil
}

// String gives the size as users write it. It rounds down, so that a size
// reported as free can be asked for.
func (b Bytes) String() string {
	if b < 0 && b != math.MinInt64 {
		return "-" + (-b).String()
	}
	for _, unit := range []struct {
		size Bytes
		name string
	}{{TiB, "Ti"}, {GiB, "Gi"}, {MiB, "Mi"}, {KiB, "Ki"}} {
		if b >= unit.size {
			hundredths := math.Floor(float64(b) / float64(unit.size) * 100)
			return strconv.FormatFloat(hundredths/100, 'f', -1, 64) + unit.name
		}
	}
	if b == 0 {
		return "0"
	}
	return fmt.Sprintf("%dB", int64(b))
}

// Percent is a part of a GPU's memory or time, from 0 to 100.
type Percent float64

// parsePercent reads "30%" or "30".
func parsePercent(s string) (Percent, error) {
	match := percentPattern.FindStringSubmatch(s)
	if match == nil {
		return 0, errors.New("not a percentage; write one like 30%")
	}
	value, err := strconv.ParseFloat(match[1], 64)
	if match[2] == "" && value > 0 && value <= 1 {
		return 0, fmt.Errorf("ambiguous, as it could be a fraction or a percentage; write it with a percent sign, like %.4g%%", value*100)
	}
	if err != nil || value < 1 || value > 100 {
		return 0, errors.New("out of range; write a percentage from 1% to 100%")
	}
	return Percent(value), nil
}

func (p Percent) String() string {
	return strconv.FormatFloat(float64(p), 'f', -1, 64) + "%"
}

// Memory is a size, or a percentage of a card's usable memory. At most one
// field is set; the zero value means that none was given.
type Memory struct {
	Bytes   Bytes
	Percent Percent
	// Auto means no size: the share books memory as its tenant allocates.
	Auto bool
}

func parseCap(s string) (Memory, error) {
	if strings.EqualFold(s, "auto") {
		return Memory{Auto: true}, nil
	}
	return ParseMemory(s)
}

// ParseMemory reads a size such as "4Gi" or "1.5 GB", or a percentage.
func ParseMemory(s string) (m Memory, err error) {
	s, err = cleanValue(s)
	switch {
	case err != nil:
	case strings.Contains(s, ","):
		err = errors.New("a comma could mean decimals or thousands; write decimals with a point, and no separators")
	case strings.HasSuffix(s, "%"):
		m.Percent, err = parsePercent(s)
	default:
		m.Bytes, err = parseBytes(s)
	}
	return m, err
}

// Of gives the amount on a card with that much usable memory. A percentage
// rounds down to a whole MiB.
func (m Memory) Of(usable Bytes) Bytes {
	if m.Percent == 0 {
		return m.Bytes
	}
	return Bytes(float64(usable)*float64(m.Percent)/100) / MiB * MiB
}

func (m Memory) String() string {
	if m.Auto {
		return "auto"
	}
	if m.Percent != 0 {
		return m.Percent.String()
	}
	return m.Bytes.String()
}

// exact is like String, but reads back as the same value.
func (m Memory) exact() string {
	if back, err := parseCap(m.String()); err == nil && back == m {
		return m.String()
	}
	return fmt.Sprintf("%dB", int64(m.Bytes))
}
