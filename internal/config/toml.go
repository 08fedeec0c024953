package config

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/pelletier/go-toml/v2"

	"gpu-shared.io/gpu-shared/internal/text"
)

// decode reads TOML in two passes. The first finds errors of syntax, and keys
// that the second would merge because it ignores case.
func decode(data []byte, f *file) error {
	var tree map[string]any
	if err := toml.Unmarshal(data, &tree); err != nil {
		return syntaxError(data, err)
	}
	if err := checkCase("", tree); err != nil {
		return err
	}
	err := toml.NewDecoder(bytes.NewReader(data)).DisallowUnknownFields().Decode(f)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		first := unknown.Errors[0]
		number, _ := first.Position()
		return fmt.Errorf("line %d: unknown key %.64q; remove it, or see docs/config.md for the keys", number, strings.Join(first.Key(), "."))
	}
	if err != nil { // only tables have types in a file
		number, line := lineOf(data, err)
		return fmt.Errorf("line %d: %.64q has the wrong form; write a table's name on a line of its own, "+
			"like [watchdog] or [gpu.0], and its keys below it", number, line)
	}
	return nil
}

func lineOf(data []byte, err error) (number int, line string) {
	number = 1
	if located, ok := errors.AsType[*toml.DecodeError](err); ok {
		number, _ = located.Position()
	}
	lines := strings.Split(string(data), "\n")
	return number, strings.TrimSuffix(lines[min(number, len(lines))-1], "\r")
}

// syntaxError names the characters that come with text copied from a web page or a word processor.
func syntaxError(data []byte, err error) error {
	number, line := lineOf(data, err)
	line, _, _ = strings.Cut(line, "#")
	for _, r := range line {
		switch {
		case strings.ContainsRune("“”„‘’‚«»", r):
			return fmt.Errorf(`line %d: the curly quote %c is not a quote in TOML; type a straight " in its place`, number, r)
		case r > unicode.MaxASCII && !unicode.IsPrint(r):
			return fmt.Errorf("line %d: it has the invisible character %U; delete it, or type a plain space in its place", number, r)
		}
	}
	cause, fix := strings.TrimPrefix(err.Error(), "toml: "), `write settings like memory = "4Gi"`
	if strings.Contains(cause, "already") {
		fix = "remove one of the two"
	}
	return fmt.Errorf("line %d: %.200s; %s", number, text.Line(cause), fix)
}

func checkCase(prefix string, table map[string]any) error {
	seen := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(table)) {
		if earlier, twice := seen[strings.ToLower(key)]; twice {
			return fmt.Errorf("%.64q and %.64q differ only by case, so they are one setting; keep one of them", prefix+earlier, prefix+key)
		}
		seen[strings.ToLower(key)] = key
		if inner, ok := table[key].(map[string]any); ok {
			if err := checkCase(fmt.Sprintf("%.64s.", prefix+key), inner); err != nil {
				return err
			}
		}
	}
	return nil
}
