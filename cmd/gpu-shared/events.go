package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
)

var eventsCommand = &cli.Command{
	Name:  "events",
	Usage: "show kills, refused requests, changed caps and changes in a GPU's health",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "json", Usage: "print a JSON object a line, with sizes in bytes"},
		&cli.BoolFlag{Name: "follow", Aliases: []string{"f"}, Usage: "keep printing new events, also across a restart of the daemon"},
	},
	Action: func(c *cli.Context) error {
		events, err := daemon(c).Events(c.Context, 0)
		if err != nil {
			return err
		}
		var seen uint64
		show := func(event client.Event) {
			if seen = event.Seq; c.Bool("json") {
				line, _ := json.Marshal(event) // it is plain data
				fmt.Fprintf(c.App.Writer, "%s\n", text.JSON(line))
			} else {
				user := text.Pad(describe.Text(cmp.Or(event.User, "-"), nameColumns/2), len("username"))
				fmt.Fprintf(c.App.Writer, "%s  %-10s %s  %s\n", event.Time.Local().Format(time.DateTime), event.Kind, user, event.Message)
			}
		}
		for _, event := range events {
			show(event)
		}
		if c.Bool("follow") {
			daemon(c).Follow(c.Context, seen, show)
		}
		return nil
	},
}
