package main

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var setCommand = &cli.Command{
	Name:      "set",
	Usage:     "change the memory cap, GPU time, priority or time limit of a running share, or a request that waits",
	ArgsUsage: "SHARE",
	Description: "SHARE is the share's id from `gpu-shared status`, its name, the container's id, or a unique prefix of an id.\n" +
		"The change lasts until the tenant stops. A waiting request keeps its place; --gpus, --devices and --wait are only for one.",
	Flags: append(keyFlags(share.InQueue),
		&cli.BoolFlag{Name: "force", Usage: "allow a cap below what the tenant uses; the watchdog then kills processes until it fits. Also allow a time limit that has passed"}),
	Action: func(c *cli.Context) error {
		if !c.Args().Present() {
			return errors.New("set needs a share, as in `gpu-shared set train --memory 6Gi`")
		}
		name, err := oneArgument(c)
		if err != nil {
			return err
		}
		request, err := flagRequest(c, share.InQueue)
		if err != nil {
			return err
		}
		if request.IsZero() {
			return errors.New("set needs something to change, as in `gpu-shared set train --memory 6Gi`")
		}
		s, err := daemon(c).Set(c.Context, name, client.Change{Request: request, Force: c.Bool("force")})
		if err != nil {
			return err
		}
		if s.Waiter != nil {
			fmt.Fprintf(c.App.Writer, "%v (%s) now asks for %s.\n", s.Owner, s.ID, s.Waiter.Request.Terms())
			return nil
		}
		fmt.Fprintf(c.App.Writer, "%v (share %s) now has %s.\n", s.Owner, s.ID, s.Terms())
		fmt.Fprintf(c.App.Writer, "This lasts until the %s stops; to keep it, change the request.\n", s.Owner.Kind.Word())
		return nil
	},
}
