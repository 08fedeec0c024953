package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/limiter/client"
)

var cordonCommand = &cli.Command{
	Name:      "cordon",
	Usage:     "keep new shares off a GPU, for maintenance",
	ArgsUsage: "GPU",
	Description: "GPU is an index or a UUID. Its running shares finish, its parked ones may still wake, and requests go on waiting.\n" +
		"The cordon lasts across restarts and reboots, until `gpu-shared uncordon`. Only root may set it.",
	Flags: []cli.Flag{&cli.StringFlag{Name: "reason", Usage: "`TEXT` that status shows, and those who are refused"}},
	Action: func(c *cli.Context) error {
		name, err := oneGPU(c)
		if err != nil {
			return err
		}
		g, err := daemon(c).Cordon(c.Context, name, client.Cordon{Reason: c.String("reason")})
		if err == nil {
			fmt.Fprintf(c.App.Writer, "GPU %d is cordoned. Shares still book %v of it.\n", g.Index, g.Booked)
		}
		return err
	},
}

var uncordonCommand = &cli.Command{
	Name:      "uncordon",
	Usage:     "let a cordoned GPU take new shares again",
	ArgsUsage: "GPU",
	Action: func(c *cli.Context) error {
		name, err := oneGPU(c)
		if err != nil {
			return err
		}
		g, err := daemon(c).Uncordon(c.Context, name)
		if err == nil && g.Problem != "" {
			fmt.Fprintf(c.App.Writer, "GPU %d is not cordoned, but takes no shares: %s.\n", g.Index, g.Problem)
		} else if err == nil {
			fmt.Fprintf(c.App.Writer, "GPU %d takes new shares.\n", g.Index)
		}
		return err
	},
}

func oneGPU(c *cli.Context) (string, error) {
	if !c.Args().Present() {
		return "", fmt.Errorf("%s needs a GPU, as in `gpu-shared %[1]s 0`", c.Command.Name)
	}
	return oneArgument(c)
}
