package doctor

import (
	"cmp"
	"context"
	"maps"
	"os/user"
	"slices"
	"strconv"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// checkLimits finds settings that load, but refuse every request or apply to nobody.
func (v *visit) checkLimits(context.Context) {
	c := v.config
	if c == nil {
		return
	}
	var cards []client.GPUStatus
	if v.status != nil {
		cards = v.status.GPUs
	}
	for _, key := range defaultsPastMax(c, cards) {
		v.note(Warn, "lower the default or raise the maximum, and reload the daemon",
			"defaults.%s is more than [max] allows in %s, so a request that relies on the default can be refused", key, v.paths.Config)
	}
	if _, err := c.Groups(); err != nil {
		v.noteError(Fail, err, "the daemon does not start or reload until then")
	}
	names := c.Outsiders.Allow
	if !c.KubeletAllocates() { // or else a quota may be a namespace's
		names = slices.Concat(names, slices.Sorted(maps.Keys(c.Quotas)), slices.Sorted(maps.Keys(c.UserMax)))
	}
	for _, name := range names {
		if _, err := user.Lookup(name); err != nil {
			if _, err := strconv.Atoi(name); err != nil {
				v.note(Warn, "write the login name as `id -un` prints it", "%s names the user %q, whom this node does not know", v.paths.Config, name)
			}
		}
	}
}

func defaultsPastMax(c *config.Config, cards []client.GPUStatus) (keys []string) {
	defaults, most := c.Defaults, c.Max
	memory := defaults.Memory
	if memory == (share.Memory{}) {
		memory.Percent = defaults.Compute
	}
	more := func(size, most share.Memory) bool {
		return most != share.Memory{} &&
			slices.ContainsFunc(cards, func(g client.GPUStatus) bool { return min(size.Of(g.Usable), g.Usable) > most.Of(g.Usable) })
	}
	for key, past := range map[string]bool{
		"memory":       more(memory, most.Memory),
		"memory-limit": more(defaults.MemoryLimit, cmp.Or(most.MemoryLimit, most.Memory)),
		"compute":      most.Compute != 0 && defaults.Compute > most.Compute,
		"gpus":         most.GPUs != 0 && defaults.GPUs > most.GPUs,
		"priority":     most.Priority != "" && defaults.Priority != "" && defaults.Priority.Rank() > most.Priority.Rank(),
	} {
		if past {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
