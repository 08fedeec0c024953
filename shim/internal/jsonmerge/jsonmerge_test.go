package jsonmerge

import "testing"

func TestOnlyTheChangeIsMerged(t *testing.T) {
	for name, c := range map[string]struct{ original, before, after, want string }{
		"unknown field":    {`{"a":1,"new":18446744073709551615}`, `{"a":1}`, `{"a":2}`, `{"a":2,"new":18446744073709551615}`},
		"nested":           {`{"p":{"a":1,"new":1}}`, `{"p":{"a":1}}`, `{"p":{"a":1,"b":2}}`, `{"p":{"a":1,"b":2,"new":1}}`},
		"removed":          {`{"a":1,"new":1}`, `{"a":1}`, `{}`, `{"new":1}`},
		"moved element":    {`[{"a":1,"new":1},{"a":2,"new":2}]`, `[{"a":1},{"a":2}]`, `[{"a":3},{"a":2}]`, `[{"a":3},{"a":2,"new":2}]`},
		"twin elements":    {`[{"new":1},{"new":2}]`, `[{},{}]`, `[{},{"a":1},{}]`, `[{"new":1},{"a":1},{"new":2}]`},
		"zero not added":   {`{"a":1}`, `{"a":1,"zero":0}`, `{"a":2,"zero":0}`, `{"a":2}`},
		"null filled":      {`{"hooks":null}`, `{}`, `{"hooks":{"a":1}}`, `{"hooks":{"a":1}}`},
		"only unknown":     {`{"hooks":{"new":1}}`, `{}`, `{"hooks":{"a":1}}`, `{"hooks":{"a":1,"new":1}}`},
		"key in odd case":  {`{"Mounts":[1]}`, `{"mounts":[1]}`, `{"mounts":[1,2]}`, `{"Mounts":[1,2]}`},
		"nothing to merge": {`{ "a": 1 }`, `{"a":1}`, `{"a":1}`, `{ "a": 1 }`},
	} {
		got, err := Merge([]byte(c.original), []byte(c.before), []byte(c.after))
		if err != nil || string(got) != c.want {
			t.Errorf("%s: got %s, %v; want %s", name, got, err, c.want)
		}
	}
}
