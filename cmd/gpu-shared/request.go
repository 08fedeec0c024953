package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// keyUsage is the help for each key of a request, as a flag.
var keyUsage = map[string]string{
	"memory":        "cap on each GPU, as a `SIZE` like 4Gi or a percentage like 25%",
	"memory-limit":  "`SIZE` that it may reach by borrowing idle memory, at the risk of being killed; --memory is then its guarantee",
	"compute":       "`PERCENT` of GPU time that is guaranteed when others compete",
	"compute-limit": "`PERCENT` of GPU time that is never exceeded",
	"gpus":          "`NUMBER` of distinct GPUs, each with the cap",
	"devices":       "`LIST` of GPUs to choose from, by index or UUID",
	"isolation":     "`KIND` of isolation: mig (a hardware partition), soft (our library) or auto",
	"on-overrun":    "`WHAT` the watchdog kills when the cap is exceeded: kill-process or kill-container",
	"containers":    "`LIST` of a pod's containers that get the GPU",
	"name":          "`NAME` that status, top, events and history show, and that set and stop take",
	"user":          "`LOGIN` whose quota pays; only root may name another than itself",
	"wait":          "wait in the queue for up to `TIME`, like 30m or forever, if there is no room",
	"priority":      "`LEVEL` that decides who goes first, on the GPU and in the queue: low, normal or high",
	"park-after":    "idle `TIME`, like 5m, after which it may be moved to host memory when its room is needed (experimental)",
}

func keyFlags(keys ...string) []cli.Flag {
	flags := make([]cli.Flag, len(keys))
	for i, key := range keys {
		flags[i] = &cli.StringFlag{Name: key, Usage: keyUsage[key]}
	}
	return flags
}

// flagRequest gives the request in a command's flags.
func flagRequest(c *cli.Context) (share.Request, error) {
	var request share.Request
	for _, flag := range c.Command.Flags {
		if key := flag.Names()[0]; keyUsage[key] != "" && c.IsSet(key) {
			if err := request.Set(key, c.String(key)); err != nil {
				return request, fmt.Errorf("--%s: %w", key, err)
			}
		}
	}
	return request, nil
}
