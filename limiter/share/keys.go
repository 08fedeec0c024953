package share

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"
)

// Trait says where a key may be used, or what it needs. Every key is an annotation and a variable.
type Trait uint

// The traits of a key.
const (
	InExec     Trait = 1 << iota // a flag of `exec`
	InSet                        // a flag of `set`: it can change while the tenant runs
	InQueue                      // a flag of `set` for a request that waits
	InDefaults                   // a key of the config's [defaults]
	InMax                        // a key of the config's [max]
	InClaim                      // a parameter of a resource claim

	ClaimDefault // its default applies to a resource claim too
	Modifier     // its default alone gives no share to a container that only asks for a GPU
	NeedsDaemon  // it bears on other tenants, so it takes a guarantee from the daemon
	NeedsLibrary // the watchdog alone cannot honour it
	confines     // a slip in its name could leave a tenant uncapped, so a looser likeness counts as one
)

// keys is the table of request keys, each bound to its field of r.
func (r *Request) keys() []Key {
	const usual, changes = InExec | InDefaults, InSet | InQueue
	return []Key{
		row("memory", &r.Memory, parseCap, usual|changes|InMax|confines,
			"cap on each GPU, as a `SIZE` like 4Gi or a percentage like 25%; or auto, which books as it allocates"),
		row("memory-limit", &r.MemoryLimit, ParseMemory, usual|changes|InMax|InClaim|Modifier|NeedsDaemon|NeedsLibrary|confines,
			"`SIZE` that it may reach by borrowing idle memory, at the risk of being killed; --memory is then its guarantee"),
		row("compute", &r.Compute, parsePercent, usual|changes|InMax|NeedsDaemon|NeedsLibrary|confines,
			"`PERCENT` of GPU time that is guaranteed when others compete"),
		row("compute-limit", &r.ComputeLimit, parsePercent, usual|changes|InClaim|NeedsLibrary|confines,
			"`PERCENT` of GPU time that is never exceeded"),
		row("gpus", &r.GPUs, parseCount, usual|InQueue|InMax|confines,
			"`NUMBER` of distinct GPUs, each with the cap"),
		row("devices", &r.Devices, parseChoice, usual|InQueue|confines,
			"`LIST` of GPUs to choose from, by index, UUID or model, like a100"),
		row("isolation", &r.Isolation, oneOf(IsolationAuto, IsolationMIG, IsolationSoft, IsolationNone), usual|confines,
			"`KIND` of isolation: mig (a hardware partition), soft (our library), auto, or none (whole cards with the bare driver)"),
		row("on-overrun", &r.OnOverrun, oneOf(KillProcess, KillContainer), usual|InClaim|ClaimDefault|confines,
			"`WHAT` the watchdog kills when the cap is exceeded: kill-process or kill-container"),
		row("containers", &r.Containers, parseContainers, confines,
			"`LIST` of a pod's containers that get the GPU"),
		row("name", &r.Name, parseName, InExec,
			"`NAME` that status, top, events and history show, and that set and stop take"),
		row("user", &r.User, parseUser, InExec,
			"`LOGIN` whose quota pays; only root may name another than itself"),
		row("wait", &r.Wait, parseWait, usual|InQueue|Modifier|NeedsDaemon,
			"wait in the queue for up to `TIME`, like 30m or forever, if there is no room"),
		row("priority", &r.Priority, oneOf(PriorityLow, PriorityNormal, PriorityHigh),
			usual|changes|InMax|InClaim|ClaimDefault|Modifier|NeedsDaemon|NeedsLibrary,
			"`LEVEL` that decides who goes first, on the GPU and in the queue: low, normal or high"),
		row("park-after", &r.ParkAfter, parseParkAfter, usual|InClaim|ClaimDefault|Modifier|NeedsDaemon|NeedsLibrary,
			"idle `TIME`, like 5m, after which it may be moved to host memory when its room is needed (experimental)"),
		row("time-limit", &r.TimeLimit, parseTimeLimit, usual|changes|InMax|Modifier,
			"longest `TIME` that it may run, like 90m, 2d or none; it then gets SIGTERM, and SIGKILL after 10 s"),
	}
}

// Key is one key of a request.
type Key struct {
	Name string
	// Help is a flag's usage, with the name of its value in backquotes.
	Help string

	traits Trait
	field  reflect.Value
	parse  func(string) (any, error)
}

func row[T any](name string, field *T, parse func(string) (T, error), traits Trait, help string) Key {
	return Key{name, help, traits, reflect.ValueOf(field).Elem(), func(s string) (any, error) { return parse(s) }}
}

// Keys gives the keys that have all of these traits, so 0 gives every key.
func Keys(traits Trait) []Key {
	return slices.DeleteFunc(new(Request).keys(), func(k Key) bool { return !k.has(traits) })
}

// Names gives the names of Keys(traits).
func Names(traits Trait) (names []string) {
	for _, k := range Keys(traits) {
		names = append(names, k.Name)
	}
	return names
}

func (k Key) has(traits Trait) bool {
	return k.traits&traits == traits
}

func (k Key) set(value string) error {
	value, err := cleanValue(value)
	if err != nil {
		return err
	}
	parsed, err := k.parse(value)
	if err != nil {
		return fmt.Errorf("%.64q: %w", value, err)
	}
	k.field.Set(reflect.ValueOf(parsed))
	return nil
}

// get writes the value so that set reads it back. It gives "" if the key was not given.
func (k Key) get() string {
	if k.field.IsZero() {
		return ""
	}
	switch value := reflect.Indirect(k.field).Interface().(type) {
	case Memory:
		return value.exact()
	case []string:
		return strings.Join(value, ",")
	case time.Duration:
		if value == Forever {
			return "forever"
		}
		return value.String()
	default:
		return quoteIfNeeded(fmt.Sprint(value))
	}
}
