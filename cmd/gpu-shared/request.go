package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// keyFlags gives a flag for each key of a request that a command takes.
func keyFlags(command share.Trait) (flags []cli.Flag) {
	for _, key := range share.Keys(command) {
		flags = append(flags, &cli.StringFlag{Name: key.Name, Usage: key.Help})
	}
	return flags
}

// flagRequest gives the request in the flags that keyFlags made.
func flagRequest(c *cli.Context, command share.Trait) (request share.Request, err error) {
	for _, key := range share.Names(command) {
		if c.IsSet(key) {
			if err := request.Set(key, c.String(key)); err != nil {
				return request, fmt.Errorf("--%s: %w", key, err)
			}
		}
	}
	return request, nil
}
