package config

import (
	"cmp"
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
	return c.Quotas[strings.ToLower(user)].or(c.Quota)
}

// QuotaOfGroup is QuotaOf for the total of a group's members.
func (c Config) QuotaOfGroup(group string) Quota {
	return c.GroupQuotas[group].or(Quota{})
}

func (q Quota) or(general Quota) Quota {
	return Quota{
		limit(q.Memory, general.Memory, noMemoryLimit), limit(q.MemoryLimit, general.MemoryLimit, noMemoryLimit),
		limit(q.Compute, general.Compute, noLimit), limit(q.Shares, general.Shares, noLimit),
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
	User  map[string]quotaFile `toml:"user"`
	Group map[string]quotaFile `toml:"group"`
}

func (r *reader) quotas(kind string, tables map[string]quotaFile) map[string]Quota {
	all := map[string]Quota{}
	for _, name := range slices.Sorted(maps.Keys(tables)) {
		all[keyOf(kind, name)] = r.quota(fmt.Sprintf("quota.%s.%.64s.", kind, text.Plain(name)), tables[name])
	}
	return all
}

// keyOf keeps the case of a group's name, by which the daemon must look it up.
func keyOf(kind, name string) string {
	if kind == "user" {
		return strings.ToLower(name)
	}
	return name
}

func unlimited(value any) bool {
	return strings.EqualFold(asText(value), "unlimited")
}

func (r *reader) memoryQuota(name string, value any) *share.Memory {
	if unlimited(value) {
		return new(noMemoryLimit)
	}
	return r.memory(name, value)
}

func (r *reader) quota(prefix string, f quotaFile) (q Quota) {
	q.Memory = r.memoryQuota(prefix+"memory", f.Memory)
	q.MemoryLimit = r.memoryQuota(prefix+"memory-limit", f.MemoryLimit)
	if written := asText(f.Compute); unlimited(f.Compute) {
		q.Compute = new(share.Percent(noLimit))
	} else if f.Compute != nil {
		// Without its sign, 2 could mean two cards.
		number, signed := strings.CutSuffix(written, "%")
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if !isZero(written) && (err != nil || !signed || !(percent >= 0 && percent < noLimit)) {
			r.fail(`%scompute: %.64q: write a percentage of one GPU, like "150%%", or "unlimited"`, prefix, written)
		}
		q.Compute = new(share.Percent(percent))
	}
	if unlimited(f.Shares) {
		q.Shares = new(noLimit)
	} else if f.Shares != nil {
		count, err := strconv.Atoi(asText(f.Shares))
		if q.Shares = &count; err != nil || count < 0 {
			r.fail(`%sshares: %.64q: write a whole number, or "unlimited"`, prefix, asText(f.Shares))
		}
	}
	return q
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

func (r *reader) outsiders(f outsidersFile) (o Outsiders) {
	action := r.choice("outsiders.action", f.Action, "ignore", "report", "kill")
	o.Kill = action == "kill"
	o.Report = action == "report" || o.Kill
	if o.Report && f.Allow == nil {
		o.Allow = []string{"root"}
	}
	for name := range strings.FieldsFuncSeq(asText(f.Allow), func(c rune) bool { return c == ',' }) {
		o.Allow = append(o.Allow, r.as("user", "outsiders.allow", name).User)
	}
	return o
}
