package doctor

import (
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
		v.note(Warn, "lower the default or raise the maximum, and restart the daemon",
			"defaults.%s is more than max.%[1]s in %s, so a request that relies on the default can be refused", key, v.paths.Config)
	}
	names := c.Outsiders.Allow
	if !c.KubeletAllocates() { // or else a quota may be a namespace's
		names = slices.Concat(names, slices.Sorted(maps.Keys(c.Quotas)))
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
	for key, past := range map[string]bool{
		"memory": most.Memory != share.Memory{} &&
			slices.ContainsFunc(cards, func(g client.GPUStatus) bool { return g.Usable > 0 && memory.Of(g.Usable) > most.Memory.Of(g.Usable) }),
		"compute":  most.Compute != 0 && defaults.Compute > most.Compute,
		"gpus":     most.GPUs != 0 && defaults.GPUs > most.GPUs,
		"priority": most.Priority != "" && defaults.Priority != "" && defaults.Priority.Rank() > most.Priority.Rank(),
	} {
		if past {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}
