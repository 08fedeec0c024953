// Package config reads the node's config.toml.
package config

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const maxFileSize = 1 << 20

// Config is the operator's settings. The zero value is the default.
type Config struct {
	// Pack fills the fullest card that fits, where the default takes the emptiest.
	Pack bool
	// SpreadPods means that the config names that default. Otherwise pods are packed, as Kubernetes
	// counts only a node's total, and would send a large pod where no card has room.
	SpreadPods bool
	// ReportOnly makes the watchdog record overruns and kill nothing.
	ReportOnly bool
	Defaults   share.Request
	// Max applies to each user, but for what the tables of the user and the user's groups set. See MaxOf.
	Max               share.Request
	UserMax, GroupMax map[string]share.Request `json:",omitempty"`
	// Quota applies to each user, but for what that user's entry in Quotas sets. See QuotaOf.
	Quota  Quota
	Quotas map[string]Quota
	// GroupQuotas are for the totals of the groups' members.
	GroupQuotas map[string]Quota `json:",omitempty"`
	// Outsiders says what to do about GPU processes that have no share.
	Outsiders Outsiders
	// ParkingMemory is the most host memory that parked tenants may hold. 0 turns parking off.
	ParkingMemory share.Bytes
	// MetricsAddress is where Prometheus metrics are served, if anywhere.
	MetricsAddress string
	// EnableMIG lists the cards that the daemon puts into MIG mode, as in share.ParseDevices.
	EnableMIG []string
	// Card applies to every card, and Cards, by index or UUID, to one.
	Card  Card
	Cards map[string]Card

	Kubernetes Kubernetes
	// Schedulers names the other schedulers whose limits are enforced, as in schedulers.Names.
	Schedulers []string

	// Path is the absolute path of the file that was read, and SHA256 the digest
	// of its bytes in hexadecimal. A missing file counts as empty.
	Path, SHA256 string
}

// GivesShares reports whether defaults apply to a container that only asks for a GPU. Those
// that only order requests, or let them borrow or be parked, do not.
func GivesShares(defaults share.Request) bool {
	return !defaults.Without(share.Modifier).IsZero()
}

// Card is the settings of a card. A nil field is not set.
type Card struct {
	// Reserve is kept out of all shares, for a desktop.
	Reserve *share.Memory
	// Capacity is the card's memory where NVML cannot tell.
	Capacity *share.Memory
	// Offer is set only in Cards. See Config.OfferOf.
	Offer Offer
}

// file is the shape of the TOML. Its values have no types, so that a wrong one
// is reported in our words and not in Go's.
type file struct {
	cardFile
	Placement any                `toml:"placement"`
	Defaults  map[string]any     `toml:"defaults"`
	Max       map[string]any     `toml:"max"`
	GPU       map[string]gpuFile `toml:"gpu"`
	Quota     quotasFile         `toml:"quota"`
	Outsiders outsidersFile      `toml:"outsiders"`
	Watchdog  struct {
		Action any `toml:"action"`
	} `toml:"watchdog"`
	Parking struct {
		HostMemory any `toml:"host-memory"`
	} `toml:"parking"`
	Metrics struct {
		Address any `toml:"address"`
	} `toml:"metrics"`
	MIG struct {
		Enable any `toml:"enable"`
	} `toml:"mig"`
	Kubernetes kubernetesFile `toml:"kubernetes"`
	Schedulers struct {
		Enforce any `toml:"enforce"`
	} `toml:"schedulers"`
}

type gpuFile struct {
	cardFile
	Offer any `toml:"offer"`
}

type cardFile struct {
	Reserve  any `toml:"reserve"`
	Capacity any `toml:"capacity"`
}

// Load reads a config. Only the file at the default path may be missing.
func Load(path string) (Config, error) {
	data, err := read(path)
	if err != nil {
		return Config{}, fmt.Errorf("reading the config: %w", err)
	}
	c, err := parse(data)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	c.SHA256 = fmt.Sprintf("%x", sha256.Sum256(data))
	c.Path, err = filepath.Abs(path)
	return c, err
}

func read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) && path == layout.DefaultConfig {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxFileSize+1))
}

func parse(data []byte) (Config, error) {
	if len(data) > maxFileSize {
		return Config{}, errors.New("a config may be 1Mi at most; check that this is the right file")
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return Config{}, err
	}
	var f file
	if err := decode(data, &f); err != nil {
		return Config{}, err
	}

	var r reader
	c := Config{
		Pack:           r.choice("placement", f.Placement, "spread", "pack") == "pack",
		ReportOnly:     r.choice("watchdog.action", f.Watchdog.Action, "kill", "report") == "report",
		Defaults:       r.request("defaults", f.Defaults, share.InDefaults),
		Card:           r.card("", f.cardFile),
		Cards:          r.cards(f.GPU),
		MetricsAddress: r.address(f.Metrics.Address),
		Schedulers:     r.enforced(f.Schedulers.Enforce),
		Quota:          r.quota("quota.", f.Quota.quotaFile),
		Quotas:         r.quotas("user", f.Quota.User),
		GroupQuotas:    r.quotas("group", f.Quota.Group),
		Outsiders:      r.outsiders(f.Outsiders),
	}
	r.maxima(&c, f.Max)
	c.SpreadPods = f.Placement != nil && !c.Pack
	c.Kubernetes = r.kubernetes(f.Kubernetes, c.Cards)
	if list := asText(f.MIG.Enable); list != "" {
		if c.EnableMIG, err = share.ParseDevices(list); err != nil {
			r.fail("mig.enable: %w", err)
		}
	}
	if size := f.Parking.HostMemory; size != nil && !isZero(asText(size)) {
		c.ParkingMemory = r.size("parking.host-memory", size).Bytes
	}
	return c, errors.Join(r.errs...)
}

// reader turns a file's values into settings. It goes on past a mistake, so that the operator learns of several at once.
type reader struct {
	errs []error
}

func (r *reader) fail(format string, args ...any) {
	const most = 10
	if len(r.errs) < most {
		r.errs = append(r.errs, fmt.Errorf(format, args...))
	}
}

// as reads a setting that is written like a key of a request.
func (r *reader) as(key, name string, value any) (request share.Request) {
	if err := request.Set(key, asText(value)); err != nil {
		r.fail("%s: %w", name, err)
	}
	return request
}

// choice reads a setting that is one of a few words. It gives "" if there is none.
func (r *reader) choice(name string, value any, words ...string) string {
	word := strings.ToLower(asText(value))
	if value != nil && !slices.Contains(words, word) {
		last := len(words) - 1
		r.fail(`%s: %.64q: write "%s" or %q`, name, asText(value), strings.Join(words[:last], `", "`), words[last])
	}
	return word
}

func (r *reader) address(value any) string {
	written := asText(value)
	if _, port, err := net.SplitHostPort(written); written != "" && (err != nil || port == "") {
		r.fail(`metrics.address: %.64q: write a host and a port in quotes, like address = "127.0.0.1:9835"`, written)
	}
	return written
}

func (r *reader) request(table string, values map[string]any, place share.Trait) (request share.Request) {
	allowed := share.Names(place)
	for _, written := range slices.Sorted(maps.Keys(values)) {
		key := strings.ToLower(written)
		if !slices.Contains(allowed, key) {
			r.fail("[%s] has no key %.64q; its keys are %s", table, written, strings.Join(allowed, ", "))
		} else if err := request.Set(key, asText(values[written])); err != nil {
			r.fail("%s.%s: %w", table, key, err)
		}
	}
	return request
}

// asText turns a TOML value into what a user would write in an annotation.
func asText(value any) string {
	switch value := value.(type) {
	case nil:
		return ""
	case map[string]any:
		return "{a table}"
	case []any:
		items := make([]string, len(value))
		for i, item := range value {
			items[i] = asText(item)
		}
		return strings.Join(items, ",")
	default:
		return strings.TrimSpace(fmt.Sprint(value))
	}
}

func (r *reader) cards(tables map[string]gpuFile) map[string]Card {
	const most = 1024
	if len(tables) > most {
		r.fail("there are %d [gpu.N] tables, and the most is %d; keep those of this node's GPUs", len(tables), most)
		return nil
	}
	all, written := map[string]Card{}, map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(tables)) {
		devices, err := share.ParseDevices(name)
		if err != nil || len(devices) != 1 || devices[0] == "all" {
			r.fail("[gpu.%.64q]: name one GPU by its index or UUID, like [gpu.0]", name)
			continue
		}
		for earlier := range all {
			if sameCard(earlier, devices[0]) {
				r.fail("[gpu.%.64s] and [gpu.%.64s] name the same GPU; merge them into one table", written[earlier], text.Plain(name))
			}
		}
		prefix := "gpu." + devices[0] + "."
		card := r.card(prefix, tables[name].cardFile)
		card.Offer = r.offer(prefix+"offer", tables[name].Offer)
		all[devices[0]], written[devices[0]] = card, text.Plain(name)
	}
	return all
}

// sameCard reports whether two names are equal, or one is the start of the other's UUID.
// Only the daemon can tell that an index and a UUID name one card.
func sameCard(a, b string) bool {
	return a == b || strings.HasPrefix(a, "GPU") && (strings.HasPrefix(a, b) || strings.HasPrefix(b, a))
}

// isZero reports whether a size or a percentage is 0, which no request may be.
func isZero(size string) bool {
	return size != "" && regexp.MustCompile(`(?i)^(0+\.?0*|\.0+)\s*([kmgt]i?b?|b|%)?$`).MatchString(size)
}

func (r *reader) card(prefix string, f cardFile) Card {
	c := Card{Reserve: r.memory(prefix+"reserve", f.Reserve)}
	if f.Capacity != nil {
		c.Capacity = new(r.size(prefix+"capacity", f.Capacity))
	}
	return c
}

// memory reads an optional size or percentage, which may be 0.
func (r *reader) memory(name string, value any) *share.Memory {
	switch {
	case value == nil:
		return nil
	case isZero(asText(value)):
		return new(share.Memory)
	default:
		return new(r.as("memory", name, value).Memory)
	}
}

func (r *reader) size(name string, value any) share.Memory {
	size := r.as("memory", name, value).Memory
	if size.Percent != 0 {
		r.fail("%s: write a size like 64Gi, not a percentage", name)
	}
	return size
}
