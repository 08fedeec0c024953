package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Quota is the most that one user's shares may add up to, over all cards. A nil field is not set.
type Quota struct {
	// Memory's percentage is of all the node's usable memory.
	Memory *share.Memory
	// MemoryLimit is for the same sum with all that the shares may borrow.
	MemoryLimit *share.Memory
	// Compute is of one card, so it may be over 100.
	Compute *share.Percent
	Shares  *int
}

// QuotaOf gives a user's quota, in which a nil field means no limit.
func (c Config) QuotaOf(user string) Quota {
	own := c.Quotas[strings.ToLower(user)]
	return Quota{
		limit(own.Memory, c.Quota.Memory, noMemoryLimit), limit(own.MemoryLimit, c.Quota.MemoryLimit, noMemoryLimit),
		limit(own.Compute, c.Quota.Compute, noLimit), limit(own.Shares, c.Quota.Shares, noLimit),
	}
}

// These stand for "unlimited", with which a user's table lifts the general quota.
const noLimit = math.MaxInt32

var noMemoryLimit = share.Memory{Bytes: math.MaxInt64}

func limit[T comparable](own, general *T, none T) *T {
	if set := cmp.Or(own, general); set != nil && *set != none {
		return set
	}
	return nil
}

type quotaFile struct {
	Memory      any `toml:"memory"`
	MemoryLimit any `toml:"memory-limit"`
	Compute     any `toml:"compute"`
	Shares      any `toml:"shares"`
}

type quotasFile struct {
	quotaFile
	User map[string]quotaFile `toml:"user"`
}

func (f quotasFile) read() (general Quota, users map[string]Quota, err error) {
	general, err = f.quota("quota.")
	for _, name := range slices.Sorted(maps.Keys(f.User)) {
		if users == nil {
			users = map[string]Quota{}
		}
		own, errOwn := f.User[name].quota(fmt.Sprintf("quota.user.%.64s.", text.Plain(name)))
		users[strings.ToLower(name)], err = own, cmp.Or(err, errOwn)
	}
	return general, users, err
}

func unlimited(value any) bool {
	return strings.EqualFold(asText(value), "unlimited")
}

func memoryQuota(name string, value any) (*share.Memory, error) {
	switch {
	case unlimited(value):
		return new(noMemoryLimit), nil
	case isZero(asText(value)):
		return new(share.Memory), nil
	default:
		return memory(name, value)
	}
}

func (f quotaFile) quota(prefix string) (q Quota, err error) {
	if q.Memory, err = memoryQuota(prefix+"memory", f.Memory); err != nil {
		return q, err
	}
	if q.MemoryLimit, err = memoryQuota(prefix+"memory-limit", f.MemoryLimit); err != nil {
		return q, err
	}
	if written := asText(f.Compute); unlimited(f.Compute) {
		q.Compute = new(share.Percent(noLimit))
	} else if f.Compute != nil {
		// Without its sign, 2 could mean two cards.
		number, signed := strings.CutSuffix(written, "%")
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if !isZero(written) && (err != nil || !signed || !(percent >= 0 && percent < noLimit)) {
			return q, fmt.Errorf(`%scompute: %.64q: write a percentage of one GPU, like "150%%", or "unlimited"`, prefix, written)
		}
		q.Compute = new(share.Percent(percent))
	}
	if unlimited(f.Shares) {
		q.Shares = new(noLimit)
	} else if f.Shares != nil {
		count, err := strconv.Atoi(asText(f.Shares))
		if q.Shares = &count; err != nil || count < 0 {
			return q, fmt.Errorf(`%sshares: %.64q: write a whole number, or "unlimited"`, prefix, asText(f.Shares))
		}
	}
	return q, nil
}

// Outsiders is the policy for GPU processes that have no share. The zero value ignores them.
type Outsiders struct {
	Report, Kill bool
	// Allow are the users whose processes are left alone.
	Allow []string
}

type outsidersFile struct {
	Action any `toml:"action"`
	Allow  any `toml:"allow"`
}

func (f outsidersFile) read() (o Outsiders, err error) {
	switch action := strings.ToLower(asText(f.Action)); {
	case action == "report", action == "kill":
		o.Report, o.Kill, o.Allow = true, action == "kill", []string{"root"}
	case action != "ignore" && f.Action != nil:
		err = fmt.Errorf(`outsiders.action: %.64q: write "ignore", "report" or "kill"`, asText(f.Action))
	}
	if f.Allow == nil {
		return o, err
	}
	o.Allow = nil
	for name := range strings.FieldsFuncSeq(asText(f.Allow), func(r rune) bool { return r == ',' }) {
		var r share.Request
		if errName := r.Set("user", name); errName != nil {
			err = errors.Join(err, fmt.Errorf("outsiders.allow: %w", errName))
		}
		o.Allow = append(o.Allow, r.User)
	}
	return o, err
}
