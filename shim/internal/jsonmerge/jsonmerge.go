// Package jsonmerge carries a change made to a typed value over to the JSON
// that it was read from, so that fields the type does not know survive.
package jsonmerge

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
)

// Merge gives original with the change from before to after. before is original
// decoded and encoded again, and after is the same once edited.
//
// An array element that is unchanged keeps its unknown fields wherever it moves.
// One that changed counts as new.
func Merge(original, before, after json.RawMessage) (json.RawMessage, error) {
	if bytes.Equal(before, after) {
		return original, nil
	}
	if o, b, a, ok := decodeAll[map[string]json.RawMessage](original, before, after); ok && o != nil && a != nil {
		return mergeObjects(o, b, a)
	}
	if o, b, a, ok := decodeAll[[]json.RawMessage](original, before, after); ok && len(o) == len(b) {
		for i, element := range a {
			if j := slices.IndexFunc(b, func(old json.RawMessage) bool { return bytes.Equal(old, element) }); j >= 0 {
				a[i], b[j] = o[j], nil
			}
		}
		return json.Marshal(a)
	}
	return after, nil
}

func decodeAll[T any](original, before, after json.RawMessage) (o, b, a T, ok bool) {
	// A field that is empty in original may be left out of before.
	ok = json.Unmarshal(original, &o) == nil && (before == nil || json.Unmarshal(before, &b) == nil) && json.Unmarshal(after, &a) == nil
	return o, b, a, ok
}

func mergeObjects(original, before, after map[string]json.RawMessage) (json.RawMessage, error) {
	// encoding/json, and so runc, takes a key in any case.
	spelling := func(key string) string {
		if _, exact := original[key]; !exact {
			for written := range original {
				if strings.EqualFold(written, key) {
					return written
				}
			}
		}
		return key
	}
	for key := range before {
		if _, kept := after[key]; !kept {
			delete(original, spelling(key))
		}
	}
	for key, value := range after {
		if bytes.Equal(before[key], value) {
			continue
		}
		written := spelling(key)
		merged, err := Merge(original[written], before[key], value)
		if err != nil {
			return nil, err
		}
		original[written] = merged
	}
	return json.Marshal(original)
}
