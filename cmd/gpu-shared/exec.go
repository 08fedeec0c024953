package main

import (
	"errors"
	"os"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var execCommand = &cli.Command{
	Name:      "exec",
	Usage:     "run a command under a share, with no container",
	ArgsUsage: "-- COMMAND [ARG...]",
	Description: "The cap covers COMMAND and all its descendants, and exec ends when they have. With no --memory,\n" +
		"it books as it allocates. With a size it also runs with no daemon, unbooked. A flag beats its GPU_SHARED_ variable.\n" +
		"The status is COMMAND's; or 75 if --wait runs out, 124 at its --time-limit, 125 if exec itself fails,\n" +
		"126 if COMMAND cannot run, 127 if it is not found.",
	Flags: append(
		keyFlags(share.InExec),
		&cli.BoolFlag{Name: "detach", Usage: "print the share's id and return, once the request is granted or in the queue; COMMAND outlives the terminal"},
		&cli.StringFlag{Name: "output", Usage: "with --detach, append the output to `FILE`", DefaultText: "gpu-shared-ID.out"},
		&cli.BoolFlag{Name: detachedFlag, Hidden: true},
		&cli.BoolFlag{Name: limiter.AdoptFlag, Hidden: true},
		&cli.BoolFlag{Name: limiter.ListCardsFlag, Hidden: true},
	),
	OnUsageError: func(c *cli.Context, err error, _ bool) error {
		return cli.Exit(usageError(c, err, true), limiter.StatusFailed)
	},
	Action: func(c *cli.Context) error {
		if c.Bool(limiter.AdoptFlag) {
			return limiter.Adopt(c.Context, paths(c))
		}
		if c.Bool(limiter.ListCardsFlag) {
			return limiter.ListCards(c.App.Writer, paths(c))
		}
		log, errLog := logger(c)
		fromFlags, errFlags := flagRequest(c, share.InExec)
		fromEnv, errEnv := share.Parse(nil, os.Environ())
		if err := errors.Join(errLog, errFlags, errEnv); err != nil {
			return cli.Exit(err, limiter.StatusFailed)
		}
		if !c.Args().Present() {
			return cli.Exit("exec needs a command, as in `gpu-shared exec --memory 4Gi -- python train.py`", limiter.StatusFailed)
		}
		var parent *submitter
		switch {
		case c.Bool(detachedFlag):
			parent = openSubmitter()
		case c.Bool("detach"):
			return detach(c)
		case c.IsSet("output"):
			return cli.Exit("--output is for --detach; add that, or redirect the output in the shell", limiter.StatusFailed)
		}
		status, err := limiter.Exec(c.Context, paths(c), fromFlags.Or(fromEnv), c.Args().Slice(), parent.accept, log)
		if err != nil && parent.refuse(err) {
			return cli.Exit("", status)
		}
		if err != nil {
			return cli.Exit(err, status)
		}
		return cli.Exit("", status)
	},
}
