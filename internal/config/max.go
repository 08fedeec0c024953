package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// MaxOf gives the most that a user may ask for. Each key is from the user's own table, or else the
// highest from those of the user's groups, or else from [max].
func (c Config) MaxOf(user string, groups []string) share.Request {
	var most share.Request
	for _, group := range groups {
		most = higher(most, c.GroupMax[group])
	}
	return c.UserMax[strings.ToLower(user)].Or(most).Or(c.Max)
}

func higher(a, b share.Request) share.Request {
	larger := func(a, b share.Memory) share.Memory {
		return share.Memory{Bytes: max(a.Bytes, b.Bytes), Percent: max(a.Percent, b.Percent)}
	}
	if a.Priority == "" || b.Priority != "" && b.Priority.Rank() > a.Priority.Rank() {
		a.Priority = b.Priority
	}
	return share.Request{
		Memory: larger(a.Memory, b.Memory), MemoryLimit: larger(a.MemoryLimit, b.MemoryLimit), Priority: a.Priority,
		Compute: max(a.Compute, b.Compute), GPUs: max(a.GPUs, b.GPUs), TimeLimit: max(a.TimeLimit, b.TimeLimit),
	}
}

// maxima reads [max], with the tables of users and groups in it.
func (r *reader) maxima(c *Config, values map[string]any) {
	general := map[string]any{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		switch kind := strings.ToLower(key); kind {
		case "user":
			c.UserMax = r.namedMaxima(kind, values[key])
		case "group":
			c.GroupMax = r.namedMaxima(kind, values[key])
		default:
			general[key] = values[key]
		}
	}
	c.Max = r.maximum("max", general)
	var most share.Request
	for _, table := range c.GroupMax {
		most = higher(most, table)
	}
	for _, size := range []share.Memory{most.Memory, most.MemoryLimit} {
		if size.Bytes != 0 && size.Percent != 0 {
			r.fail("[max.group] has both %v and %v for one key, and a member of both groups gets the larger; write them all as sizes, or all as percentages", size.Bytes, size.Percent)
		}
	}
}

func (r *reader) namedMaxima(kind string, value any) map[string]share.Request {
	all := map[string]share.Request{}
	tables, isTable := value.(map[string]any)
	for _, name := range slices.Sorted(maps.Keys(tables)) {
		keys, named := tables[name].(map[string]any)
		isTable = isTable && named
		all[keyOf(kind, name)] = r.maximum(fmt.Sprintf("max.%s.%.64s", kind, text.Plain(name)), keys)
	}
	if !isTable {
		r.fail("max.%s: give each %[1]s a table, [max.%[1]s.NAME], with its keys below it", kind)
	}
	return all
}

func (r *reader) maximum(table string, values map[string]any) share.Request {
	most := r.request(table, values, share.InMax)
	if most.Memory.Auto {
		r.fail("%s.memory: \"auto\" is no limit; write a size like 12Gi, or leave it out", table)
	}
	return most
}
