package main

import (
	"os"
	"os/signal"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter"
)

var daemonCommand = &cli.Command{
	Name:  "daemon",
	Usage: "grant and watch this node's shares",
	Description: "Runs in the foreground until SIGTERM or SIGINT. Tenants keep their caps while it is stopped,\n" +
		"and it reloads their shares when it starts again. On SIGHUP it reads its config again.",
	Action: func(c *cli.Context) error {
		ctx, stop := signal.NotifyContext(c.Context, unix.SIGTERM, unix.SIGINT)
		defer stop()
		signal.Ignore(unix.SIGPIPE) // a log reader that dies must not take the watchdog with it
		reload := make(chan os.Signal, 1)
		signal.Notify(reload, unix.SIGHUP)
		log, err := logger(c)
		if err != nil {
			return err
		}
		return limiter.Serve(ctx, paths(c), reload, log)
	},
}
