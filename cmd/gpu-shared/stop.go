package main

import (
	"errors"
	"fmt"

	"github.com/urfave/cli/v2"
)

var stopCommand = &cli.Command{
	Name:      "stop",
	Usage:     "stop a running container or command, or take a request out of the queue",
	ArgsUsage: "SHARE...",
	Description: "SHARE is a name, or an id from `gpu-shared status` or a unique prefix of one. Its processes get SIGTERM,\n" +
		"and SIGKILL after 10 s. You may stop your own shares, and root may stop any.",
	Action: func(c *cli.Context) error {
		if !c.Args().Present() {
			return errors.New("stop needs a share, as in `gpu-shared stop train`")
		}
		var errs []error
		for _, name := range c.Args().Slice() {
			switch s, err := daemon(c).Stop(c.Context, name); {
			case err != nil:
				errs = append(errs, err)
			case s.Queued:
				fmt.Fprintf(c.App.Writer, "%v has left the queue.\n", s.Owner)
			case s.Killed:
				fmt.Fprintf(c.App.Writer, "%v (share %s) did not end on SIGTERM, and was killed.\n", s.Owner, s.ID)
			default:
				fmt.Fprintf(c.App.Writer, "%v (share %s) has ended.\n", s.Owner, s.ID)
			}
		}
		return errors.Join(errs...)
	},
}
