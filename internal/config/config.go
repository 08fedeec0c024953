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
	Max        share.Request
	// Quota applies to each user, but for what that user's entry in Quotas sets. See QuotaOf.
	Quota  Quota
	Quotas map[string]Quota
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

	var c Config
	var errs [13]error
	c.Pack, errs[0] = isSecond("placement", f.Placement, "spread", "pack")
	c.SpreadPods = f.Placement != nil && !c.Pack
	c.ReportOnly, errs[1] = isSecond("watchdog.action", f.Watchdog.Action, "kill", "report")
	c.Defaults, errs[2] = request("defaults", f.Defaults, share.InDefaults)
	c.Max, errs[3] = request("max", f.Max, share.InMax)
	c.Card, errs[4] = f.card("")
	c.Cards, errs[5] = cards(f.GPU)
	c.MetricsAddress, errs[6] = address(f.Metrics.Address)
	if list := asText(f.MIG.Enable); list != "" {
		if c.EnableMIG, err = share.ParseDevices(list); err != nil {
			errs[7] = fmt.Errorf("mig.enable: %w", err)
		}
	}
	if errs[5] == nil {
		c.Kubernetes, errs[8] = f.Kubernetes.read(c.Cards)
	}
	c.Schedulers, errs[9] = enforced(f.Schedulers.Enforce)
	c.Quota, c.Quotas, errs[10] = f.Quota.read()
	c.Outsiders, errs[11] = f.Outsiders.read()
	c.ParkingMemory, errs[12] = hostMemory(f.Parking.HostMemory)
	return c, errors.Join(errs[:]...)
}

func hostMemory(value any) (share.Bytes, error) {
	if value == nil || isZero(asText(value)) {
		return 0, nil
	}
	size, err := memory("parking.host-memory", value)
	if err != nil {
		return 0, err
	}
	if size.Percent != 0 {
		return 0, errors.New("parking.host-memory: write a size like 64Gi, not a percentage")
	}
	return size.Bytes, nil
}

func address(value any) (string, error) {
	written := asText(value)
	if _, port, err := net.SplitHostPort(written); written != "" && (err != nil || port == "") {
		return "", fmt.Errorf(`metrics.address: %.64q: write a host and a port in quotes, like address = "127.0.0.1:9835"`, written)
	}
	return written, nil
}

// isSecond reads a setting with two values, of which the first is the default.
func isSecond(name string, value any, first, second string) (bool, error) {
	if value == nil {
		return false, nil
	}
	word := strings.ToLower(asText(value))
	if word != first && word != second {
		return false, fmt.Errorf("%s: %.64q: write %q or %q", name, asText(value), first, second)
	}
	return word == second, nil
}

func request(table string, values map[string]any, place share.Trait) (share.Request, error) {
	allowed := share.Names(place)
	var r share.Request
	for _, written := range slices.Sorted(maps.Keys(values)) {
		name := strings.ToLower(written)
		if !slices.Contains(allowed, name) {
			return r, fmt.Errorf("[%s] has no key %.64q; its keys are %s", table, written, strings.Join(allowed, ", "))
		}
		if err := r.Set(name, asText(values[written])); err != nil {
			return r, fmt.Errorf("%s.%s: %w", table, name, err)
		}
	}
	return r, nil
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

func cards(tables map[string]gpuFile) (map[string]Card, error) {
	const most = 1024
	if len(tables) > most {
		return nil, fmt.Errorf("there are %d [gpu.N] tables, and the most is %d; keep those of this node's GPUs", len(tables), most)
	}
	all, written := map[string]Card{}, map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(tables)) {
		devices, err := share.ParseDevices(name)
		if err != nil || len(devices) != 1 || devices[0] == "all" {
			return nil, fmt.Errorf("[gpu.%.64q]: name one GPU by its index or UUID, like [gpu.0]", name)
		}
		for earlier := range all {
			if sameCard(earlier, devices[0]) {
				return nil, fmt.Errorf("[gpu.%.64s] and [gpu.%.64s] name the same GPU; merge them into one table", written[earlier], text.Plain(name))
			}
		}
		written[devices[0]] = text.Plain(name)
		prefix := "gpu." + devices[0] + "."
		card, err := tables[name].card(prefix)
		if err != nil {
			return nil, err
		}
		if card.Offer, err = offer(prefix+"offer", tables[name].Offer); err != nil {
			return nil, err
		}
		all[devices[0]] = card
	}
	return all, nil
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

func (f cardFile) card(prefix string) (c Card, err error) {
	if isZero(asText(f.Reserve)) {
		c.Reserve = new(share.Memory)
	} else if c.Reserve, err = memory(prefix+"reserve", f.Reserve); err != nil {
		return c, err
	}
	if c.Capacity, err = memory(prefix+"capacity", f.Capacity); err != nil {
		return c, err
	}
	if c.Capacity != nil && c.Capacity.Percent != 0 {
		return c, fmt.Errorf("%scapacity: write a size like 96Gi, not a percentage", prefix)
	}
	return c, nil
}

func memory(name string, value any) (*share.Memory, error) {
	if value == nil {
		return nil, nil //nolint:nilnil // the setting is optional
	}
	m, err := share.ParseMemory(asText(value))
	if err != nil {
		return nil, fmt.Errorf("%s: %.64q: %w", name, asText(value), err)
	}
	return &m, nil
}
