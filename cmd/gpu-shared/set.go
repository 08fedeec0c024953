package main

import (
	"errors"
	"flag"
	"fmt"
	"io"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var setCommand = &cli.Command{
	Name:      "set",
	Usage:     "change the memory cap, GPU time or priority of a running container or command",
	ArgsUsage: "SHARE",
	Description: "SHARE is the share's id from `gpu-shared status`, its name, the container's id, or a unique prefix of an id.\n" +
		"The change lasts until the tenant stops.",
	Flags: append(keyFlags(share.InSet),
		&cli.BoolFlag{Name: "force", Usage: "allow a cap below what the tenant uses; the watchdog then kills processes until it fits"}),
	Action: func(c *cli.Context) error {
		if !c.Args().Present() {
			return errors.New("set needs a share, as in `gpu-shared set train --memory 6Gi`")
		}
		if err := parseTrailingFlags(c); err != nil {
			return usageError(c, err, true)
		}
		request, err := flagRequest(c, share.InSet)
		if err != nil {
			return err
		}
		if request.IsZero() {
			return errors.New("set needs something to change, as in `gpu-shared set train --memory 6Gi`")
		}
		s, err := daemon(c).Set(c.Context, c.Args().First(), client.Change{Request: request, Force: c.Bool("force")})
		if err != nil {
			return err
		}
		fmt.Fprintf(c.App.Writer, "%v (share %s) now has %s.\n", s.Owner, s.ID, s.Terms())
		fmt.Fprintf(c.App.Writer, "This lasts until the %s stops; to keep it, change the request.\n", s.Owner.Kind.Word())
		return nil
	},
}

// parseTrailingFlags reads the flags after the first argument, where urfave/cli stops.
func parseTrailingFlags(c *cli.Context) error {
	set := flag.NewFlagSet(c.Command.Name, flag.ContinueOnError)
	set.SetOutput(io.Discard)
	for _, f := range c.Command.Flags {
		if err := f.Apply(set); err != nil {
			return err
		}
	}
	err := set.Parse(c.Args().Tail())
	if err == nil && set.NArg() > 0 {
		err = fmt.Errorf("unexpected argument %q", set.Arg(0))
	}
	set.Visit(func(f *flag.Flag) { err = errors.Join(err, c.Set(f.Name, f.Value.String())) })
	return err
}
