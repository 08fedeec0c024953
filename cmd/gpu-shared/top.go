package main

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/top"
)

var topCommand = &cli.Command{
	Name:  "top",
	Usage: "watch each GPU and tenant: memory against the cap, GPU time and kills",
	Description: "TIME is the part of the GPU's time that a tenant got, which is known only while compute is throttled.\n" +
		"GUARANTEE is its --compute, and LIMIT its --compute-limit.\n" +
		"q quits. Into a pipe or a file it prints one plain frame. NO_COLOR turns colour off.",
	Flags: []cli.Flag{&cli.DurationFlag{Name: "interval", Usage: "take a sample every `TIME`", Value: time.Second}},
	Action: func(c *cli.Context) error {
		const least = 100 * time.Millisecond
		if c.Duration("interval") < least {
			return fmt.Errorf("--interval %v is too short; the least is %v", c.Duration("interval"), least)
		}
		return top.Run(c.Context, daemon(c), c.Duration("interval"))
	},
}
