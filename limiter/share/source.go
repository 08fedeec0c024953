package share

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/xrash/smetrics"
)

const (
	annotationPrefix = "gpu-shared.io/"
	variablePrefix   = "GPU_SHARED_"
)

var (
	// A Service named gpu-shared-… makes Kubernetes put these in every pod nearby.
	serviceLink = regexp.MustCompile(`_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)$`)

	ourDomain  = regexp.MustCompile(`^\s*gpu[-_. ]?shared?(\.io)?[/.:]`)
	separators = strings.NewReplacer("_", "", "-", "", ".", "", " ", "")

	// Words that people reach for in place of "memory".
	memoryWords = []string{"MEM", "RAM", "CAP", "LIMIT", "FRACTION"}
)

// Parse reads the request in a container's annotations and environment. An
// annotation beats a variable. Any name that looks like a misspelling of ours
// is an error, since ignoring it would leave the container uncapped.
func Parse(annotations map[string]string, env []string) (Request, error) {
	var r Request
	for _, name := range slices.Sorted(maps.Keys(annotations)) {
		keyName, ours := strings.CutPrefix(name, annotationPrefix)
		if !ours {
			if ourDomain.MatchString(strings.ToLower(name)) {
				return Request{}, fmt.Errorf("annotation %.80q: ours are written like %smemory", name, annotationPrefix)
			}
			continue
		}
		if err := r.Set(keyName, annotations[name]); err != nil {
			return Request{}, fmt.Errorf("annotation %.80q: %w", name, err)
		}
	}
	fromEnv, err := parseEnv(env)
	if err != nil {
		return Request{}, err
	}
	return r.Or(fromEnv), nil
}

func parseEnv(env []string) (Request, error) {
	values := map[string]string{} // of two with one name, the last counts
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		values[name] = value
	}
	var r Request
	for _, k := range r.keys() {
		if value, ok := values[k.variable()]; ok {
			if err := k.set(value); err != nil {
				return Request{}, fmt.Errorf("variable %s: %w", k.variable(), err)
			}
			delete(values, k.variable())
		}
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if meant := nearMiss(name); meant != "" {
			return Request{}, fmt.Errorf("variable %.80q is not one of ours; did you mean %s?", name, meant)
		}
	}
	return r, nil
}

func (k Key) variable() string {
	return variablePrefix + strings.ToUpper(strings.ReplaceAll(k.Name, "-", "_"))
}

// nearMiss gives the variable of ours that a name was probably meant to be, or "".
func nearMiss(name string) string {
	bare := separators.Replace(strings.ToUpper(name))
	if !strings.HasPrefix(bare, "G") && !strings.Contains(bare, "GPU") || serviceLink.MatchString(name) {
		return ""
	}
	// Backwards, so that compute-limit is tried before compute.
	for _, k := range slices.Backward(Keys(0)) {
		want, typos := separators.Replace(k.variable()), 1
		if k.has(confines) {
			typos = 2
		}
		if len(bare) <= len(want)+typos && smetrics.WagnerFischer(bare, want, 1, 1, 1) <= typos {
			return k.variable()
		}
	}
	rest, ours := strings.CutPrefix(bare, separators.Replace(variablePrefix))
	if !ours || len(rest) < len("MEM") {
		return ""
	}
	for _, k := range Keys(confines) {
		word := separators.Replace(strings.ToUpper(k.Name))
		if strings.HasPrefix(word, rest) || strings.Contains(rest, word) {
			return k.variable()
		}
	}
	if slices.ContainsFunc(memoryWords, func(word string) bool { return strings.Contains(rest, word) }) {
		return variablePrefix + "MEMORY"
	}
	return ""
}
