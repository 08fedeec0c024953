package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/top"
)

var topCommand = &cli.Command{
	Name:  "top",
	Usage: "watch each GPU and tenant, the queue and the users",
	Description: "TIME is the part of the GPU's time that a tenant got, and DELAY the part of the time in which it had work\n" +
		"and was throttled. GUARANTEE is its --compute, and LIMIT its --compute-limit.\n" +
		"The arrow keys, j and k, PgUp and PgDn, and g and G scroll. s changes the order, and q quits.\n" +
		"Into a pipe or a file it prints one plain frame. NO_COLOR turns colour off.",
	Flags: []cli.Flag{
		&cli.DurationFlag{Name: "interval", Usage: "take a sample every `TIME`", Value: time.Second},
		&cli.StringFlag{Name: "sort", Usage: "order each GPU's tenants by `KEY`: " + strings.Join(top.Orders, ", "), Value: top.Orders[0]},
	},
	Action: func(c *cli.Context) error {
		const least = 100 * time.Millisecond
		if c.Duration("interval") < least {
			return fmt.Errorf("--interval %v is too short; the least is %v", c.Duration("interval"), least)
		}
		order := slices.Index(top.Orders, strings.ToLower(strings.TrimSpace(c.String("sort"))))
		if order < 0 {
			return fmt.Errorf("--sort %.64q: write one of %s", c.String("sort"), strings.Join(top.Orders, ", "))
		}
		return top.Run(c.Context, daemon(c), c.Duration("interval"), order)
	},
}
