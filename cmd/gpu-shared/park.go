package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/client"
)

var parkCommand = &cli.Command{
	Name:      "park",
	Usage:     "move a tenant to host memory now, until its next CUDA call (experimental)",
	ArgsUsage: "SHARE...",
	Description: "SHARE is named as for stop, and must have been started with park-after. It need not be idle.\n" +
		"You may park your own shares, and root may park any.",
	Action: func(c *cli.Context) error { return moveEach(c, (*client.Client).Park, client.StateParked) },
}

var resumeCommand = &cli.Command{
	Name:        "resume",
	Usage:       "bring a parked tenant back to its GPUs, before it makes a CUDA call",
	ArgsUsage:   "SHARE...",
	Description: "SHARE is named as for stop. If it is not back in 30 s, resume fails, and the tenant goes on waiting for room.",
	Action:      func(c *cli.Context) error { return moveEach(c, (*client.Client).Resume, client.StateRunning) },
}

func moveEach(c *cli.Context, move func(*client.Client, context.Context, string) (client.ShareStatus, error), goal client.State) error {
	if !c.Args().Present() {
		return fmt.Errorf("%s needs a share, as in `gpu-shared %[1]s notebook`", c.Command.Name)
	}
	var errs []error
	for _, name := range c.Args().Slice() {
		switch s, err := move(daemon(c), c.Context, name); {
		case err != nil:
			errs = append(errs, err)
		case s.State == goal:
			fmt.Fprintf(c.App.Writer, "%v (share %s) is %s.\n", s.Owner, s.ID, s.State)
		case goal == client.StateParked && s.State != client.StateParking:
			fmt.Fprintf(c.App.Writer, "%v (share %s) was parked, and has made a CUDA call since.\n", s.Owner, s.ID)
		default:
			errs = append(errs, fmt.Errorf("%v (share %s) is still %s; `gpu-shared status` shows how it goes on", s.Owner, s.ID, s.State))
		}
	}
	return errors.Join(errs...)
}
