// Package share defines what a user asks for (a Request), what the node grants
// (a Share), and how both are written.
package share

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// MaxGPUs is the most GPUs that one share can hold.
const MaxGPUs = 16

const maxValueLength = 4096

// Isolation says what keeps a tenant apart from its neighbours.
type Isolation string

// The values of the key "isolation".
const (
	IsolationAuto Isolation = "auto"
	IsolationMIG  Isolation = "mig"
	IsolationSoft Isolation = "soft"
	IsolationNone Isolation = "none"
)

// Overrun says what the watchdog stops when a tenant passes its cap.
type Overrun string

// The values of the key "on-overrun".
const (
	KillProcess   Overrun = "kill-process"
	KillContainer Overrun = "kill-container"
)

// Priority says who goes first, on a card and in the queue. The empty value counts as PriorityNormal.
type Priority string

// The values of the key "priority".
const (
	PriorityLow    Priority = "low"
	PriorityNormal Priority = "normal"
	PriorityHigh   Priority = "high"
)

// Rank gives -1, 0 or 1 for low, normal or high.
func (p Priority) Rank() int {
	switch p {
	case PriorityLow:
		return -1
	case PriorityHigh:
		return 1
	default:
		return 0
	}
}

// Request is what a user asks for. A field's zero value means that its key was
// not given. In JSON it is an object of keys and values as users write them.
// Each field has a row in the table in keys.go.
type Request struct {
	Memory       Memory
	Compute      Percent
	ComputeLimit Percent
	GPUs         int
	Devices      []string // NVML indexes, UUIDs or their prefixes, models, or just "all"
	Isolation    Isolation
	OnOverrun    Overrun
	Containers   []string
	Name         string
	User         string
	Wait         *time.Duration // may be 0, or Forever
	Priority     Priority
	// MemoryLimit is the most that the tenant may hold by borrowing. Memory is then its guarantee.
	MemoryLimit Memory
	// ParkAfter is how long the tenant must be idle before it may be moved to host memory. It may be Forever.
	ParkAfter time.Duration
	// TimeLimit is the longest that the tenant may run, not counting the time for which it is parked. It may be Forever.
	TimeLimit time.Duration
}

// Set gives one key a value, both as users write them. The error does not say
// where the value came from, which only the caller knows.
func (r *Request) Set(name, value string) error {
	for _, k := range r.keys() {
		if k.Name == name {
			return k.set(value)
		}
	}
	return fmt.Errorf("no such key; the keys are %s", strings.Join(Names(0), ", "))
}

// IsZero reports whether no key was given.
func (r Request) IsZero() bool {
	return len(r.values()) == 0
}

// Given gives the names of the keys that were given, in alphabetical order.
func (r Request) Given() []string {
	return slices.Sorted(maps.Keys(r.values()))
}

// Or fills each key that r lacks from defaults.
func (r Request) Or(defaults Request) Request {
	values := defaults.values()
	for _, k := range r.keys() {
		if value, ok := values[k.Name]; ok && k.get() == "" {
			_ = k.set(value) // a default that does not parse is no default
		}
	}
	return r
}

// Only drops the keys that lack a trait.
func (r Request) Only(trait Trait) Request {
	return r.drop(func(k Key) bool { return !k.has(trait) })
}

// Without drops the keys that have a trait.
func (r Request) Without(trait Trait) Request {
	return r.drop(func(k Key) bool { return k.has(trait) })
}

func (r Request) drop(which func(Key) bool) Request {
	for _, k := range r.keys() {
		if which(k) {
			k.field.SetZero()
		}
	}
	return r
}

func (r Request) values() map[string]string {
	values := map[string]string{}
	for _, k := range r.keys() {
		if value := k.get(); value != "" {
			values[k.Name] = value
		}
	}
	return values
}

// Terms gives the keys that are set, for a message.
func (r Request) Terms() string {
	var terms []string
	for _, k := range r.keys() {
		if size, isSize := k.field.Interface().(Memory); isSize && size != (Memory{}) {
			terms = append(terms, fmt.Sprint(k.Name, " ", size))
		} else if value := k.get(); value != "" {
			terms = append(terms, k.Name+" "+value)
		}
	}
	return strings.Join(terms, ", ")
}

// MarshalJSON implements json.Marshaler.
func (r Request) MarshalJSON() ([]byte, error) {
	return json.Marshal(r.values())
}

// UnmarshalJSON implements json.Unmarshaler. It checks every key and value.
func (r *Request) UnmarshalJSON(data []byte) error {
	var values map[string]string
	if err := json.Unmarshal(data, &values); err != nil {
		return err
	}
	*r = Request{}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if err := r.Set(name, values[name]); err != nil {
			return fmt.Errorf("key %.64q: %w", name, err)
		}
	}
	return nil
}

// cleanValue drops the spaces, line ends and quotes that come with a value
// from an env file or a template.
func cleanValue(s string) (string, error) {
	if len(s) > maxValueLength {
		return "", fmt.Errorf("the value is %d bytes long; the most is %d", len(s), maxValueLength)
	}
	s = strings.TrimSpace(s)
	if n := len(s); n >= 2 && s[0] == s[n-1] && (s[0] == '"' || s[0] == '\'') {
		s = strings.TrimSpace(s[1 : n-1])
	}
	if s == "" {
		return "", errors.New("the value is empty; give one, or leave the key out")
	}
	return s, nil
}

// quoteIfNeeded writes text so that cleanValue gives it back.
func quoteIfNeeded(s string) string {
	if clean, _ := cleanValue(s); clean != s {
		return `"` + s + `"`
	}
	return s
}

func parseName(s string) (string, error) {
	const most = 256
	if len(s) > most || !utf8.ValidString(s) {
		return "", fmt.Errorf("a name is UTF-8 text of %d bytes at most", most)
	}
	return s, nil
}

// parseUser takes in what directory servers give, such as alice@example.com and LAB\alice.
// A regular expression for any script's letters would add 10 ms to the start of each of our programs.
func parseUser(s string) (string, error) {
	const inside = `.@\$ -`
	odd := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsNumber(r) && r != '_' && !strings.ContainsRune(inside, r)
	}
	if s == "" || utf8.RuneCountInString(s) > 128 || strings.ContainsFunc(s, odd) || strings.ContainsAny(s[:1], inside) {
		return "", errors.New("not a login name; write one as `id -un` prints it")
	}
	return s, nil
}

func parseCount(s string) (int, error) {
	n, err := strconv.Atoi(s)
	if err != nil || n < 1 || n > MaxGPUs {
		return 0, fmt.Errorf("write a whole number from 1 to %d", MaxGPUs)
	}
	return n, nil
}

func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(s string) (T, error) {
		names := make([]string, len(choices))
		for i, choice := range choices {
			if strings.EqualFold(strings.ReplaceAll(s, "_", "-"), string(choice)) {
				return choice, nil
			}
			names[i] = string(choice)
		}
		return "", fmt.Errorf("write one of %s", strings.Join(names, ", "))
	}
}

const maxUUID, maxModel, maxContainerName = 40, 96, 63

var (
	uuidPattern      = regexp.MustCompile(`^gpu-[0-9a-f][0-9a-f-]*$`)
	modelPattern     = regexp.MustCompile(`^[a-z0-9][a-z0-9 ._()-]*$`)
	notModel         = regexp.MustCompile(`^(gpu|mig)-|^(all|none|void|[^a-z]*)$`)
	containerPattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]*[a-z0-9])?$`)
)

// ParseDevices reads a list of GPUs, such as "0,2" or "GPU-5e1c…", or "all".
func ParseDevices(s string) ([]string, error) {
	s, err := cleanValue(s)
	if err != nil {
		return nil, err
	}
	return parseGPUs(s, parseDevice)
}

// parseChoice is ParseDevices for a list that may hold models too.
func parseChoice(s string) ([]string, error) {
	return parseGPUs(s, func(item string) (string, error) {
		device, err := parseDevice(item)
		if err == nil {
			return device, nil
		}
		model := strings.Join(strings.Fields(item), " ")
		if len(model) > maxModel || !modelPattern.MatchString(model) || notModel.MatchString(model) {
			return "", fmt.Errorf("%.64q is not a GPU's index, UUID or model; `nvidia-smi -L` lists them", item)
		}
		return model, nil
	})
}

func parseGPUs(s string, parse func(string) (string, error)) ([]string, error) {
	if strings.EqualFold(s, "all") {
		return []string{"all"}, nil
	}
	return parseList(s, parse)
}

func parseDevice(item string) (string, error) {
	if index, err := strconv.ParseUint(item, 10, 16); err == nil {
		return strconv.FormatUint(index, 10), nil
	}
	if len(item) <= maxUUID && uuidPattern.MatchString(item) {
		return "GPU" + item[len("gpu"):], nil
	}
	return "", fmt.Errorf("%.64q is not a GPU's index or UUID; `nvidia-smi -L` lists both", item)
}

func parseContainers(s string) ([]string, error) {
	return parseList(s, func(item string) (string, error) {
		if len(item) > maxContainerName || !containerPattern.MatchString(item) {
			return "", fmt.Errorf("%.64q is not a container's name; write a list like train,eval", item)
		}
		return item, nil
	})
}

// parseList reads comma-separated items in lower case, and drops repeats.
func parseList(s string, parse func(string) (string, error)) ([]string, error) {
	var list []string
	for item := range strings.SplitSeq(strings.TrimSuffix(strings.ToLower(s), ","), ",") {
		item, err := parse(strings.TrimSpace(item))
		if err != nil {
			return nil, err
		}
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list, nil
}
