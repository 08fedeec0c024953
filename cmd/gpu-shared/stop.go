package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/client"
)

var stopCommand = &cli.Command{
	Name:      "stop",
	Usage:     "stop running containers and commands, and take requests out of the queue",
	ArgsUsage: "[SHARE...]",
	Description: "SHARE is a name, a pattern for names such as 'seed*', or an id from `gpu-shared status` or a unique prefix of one.\n" +
		"The requests leave the queue first. Processes then get SIGTERM, and SIGKILL after 10 s.\n" +
		"You may stop your own shares, and root may stop any.",
	Flags: []cli.Flag{&cli.StringFlag{Name: "user", Usage: "stop only the shares of `NAME`: all of them, if no SHARE is given"}},
	Action: func(c *cli.Context) error {
		names, err := arguments(c)
		user := strings.TrimSpace(c.String("user"))
		switch {
		case err != nil:
			return err
		case c.IsSet("user") && user == "":
			return errors.New("--user is empty; give a login name")
		case len(names) == 0 && user == "":
			return errors.New("stop needs a share or --user, as in `gpu-shared stop train`")
		}
		all, err := daemon(c).StopAll(c.Context, client.Selection{Names: names, User: user})
		if err == nil && len(all) == 0 {
			fmt.Fprintf(c.App.Writer, "User %q has no share and no request.\n", user)
		}
		errs := []error{err}
		for _, s := range all {
			switch {
			case s.Error != nil:
				errs = append(errs, s.Error)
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
