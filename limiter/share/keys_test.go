package share

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func TestEachFieldOfARequestHasOneRow(t *testing.T) {
	var r Request
	rows := map[any]int{}
	for _, k := range r.keys() {
		rows[k.field.Addr().Interface()]++
	}
	for field, value := range reflect.ValueOf(&r).Elem().Fields() {
		if n := rows[value.Addr().Interface()]; n != 1 {
			t.Errorf("%s has %d rows", field.Name, n)
		}
	}
}

func TestEveryKeySurvivesMergingAsItWasWritten(t *testing.T) {
	written := map[string]string{
		"memory": "2000000000B", "memory-limit": "50%", "compute": "12.5%", "compute-limit": "80%", "gpus": "2",
		"devices": "0,GPU-ab", "isolation": "soft", "on-overrun": "kill-container", "containers": "a,b",
		"name": `""quoted""`, "user": `LAB\alice`, "wait": "0s", "priority": "low", "park-after": "forever", "time-limit": "1h30m0s",
	}
	var r Request
	for _, name := range Names(0) {
		if err := r.Set(name, written[name]); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
	}
	if got := r.Only(InSet).Or(r.Without(InSet)).values(); !reflect.DeepEqual(got, written) {
		t.Errorf("got %q, want %q", got, written)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile("../../" + path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func checkList(t *testing.T, where string, got, want []string) {
	t.Helper()
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("%s lists %q, and the table %q", where, got, want)
	}
}

func TestChartsSchemaFollowsTheTable(t *testing.T) {
	schema := gjson.Parse(readFile(t, "packaging/helm/gpu-shared/values.schema.json"))
	for table, trait := range map[string]Trait{"defaults": InDefaults, "max": InMax} {
		var names []string
		for _, name := range schema.Get("properties.settings.properties." + table + ".propertyNames.enum").Array() {
			names = append(names, name.String())
		}
		checkList(t, "the schema's "+table, slices.DeleteFunc(names, func(name string) bool { return name == "user" }), Names(trait))
	}
}

func TestDocsFollowTheTable(t *testing.T) {
	lacking := func(trait Trait) []string {
		return slices.DeleteFunc(Names(0), func(name string) bool { return slices.Contains(Names(trait), name) })
	}
	for _, c := range []struct {
		page, lists string // the pattern's group holds keys in backquotes
		want        []string
	}{
		{"requests.md", "(?m)^\\| (`[a-z-]+`) \\|.*\\|.*\\|$", Names(0)},
		{"requests.md", "but for (.*), a flag of `exec`", lacking(InExec)},
		{"requests.md", "(?m)^(.*) can change\\. ", Names(InSet)},
		{"requests.md", `nothing is booked, and (.*) are refused`, Names(NeedsDaemon)},
		{"config.md", `\(requests.md\) except ([^.]*)\.`, lacking(InDefaults)},
		{"config.md", "If they hold more than (.*), they also", Names(Modifier)},
		{"config.md", "(?m)^\\| `\\[max\\]` ([^|]*)", Names(InMax)},
		{"dra.md", "(?m)^(.*) are opaque parameters", Names(InClaim)},
	} {
		var names []string
		for _, list := range regexp.MustCompile(c.lists).FindAllStringSubmatch(readFile(t, "docs/"+c.page), -1) {
			for _, name := range regexp.MustCompile("`[a-z-]+`").FindAllString(list[1], -1) {
				names = append(names, strings.Trim(name, "`-"))
			}
		}
		checkList(t, c.page+" at "+c.lists, names, c.want)
	}
}
