package main

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/top"
)

var topCommand = &cli.Command{
	Name:  "top",
	Usage: "watch each card and tenant: memory against the cap, GPU time and kills",
	Description: "TIME is the GPU time that a paced tenant got, OWED is its guarantee and LIMIT its ceiling.\n" +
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
