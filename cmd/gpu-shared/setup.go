package main

import (
	"errors"
	"fmt"
	"os/signal"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
	"gpu-shared.io/gpu-shared/limiter"
)

var setupCommand = &cli.Command{
	Name:      "setup",
	Usage:     "give the host's CUDA and Vulkan programs shares, and register the runtime gpu-shared with the container engines",
	ArgsUsage: "[host|" + strings.Join(setup.Names, "|") + "]",
	Description: "With nothing named, it sets up the host and each engine that is installed. For the host, it puts the\n" +
		"intercept library first in the loader's cache. For an engine, it keeps your settings, has the engine\n" +
		"check the result, and puts the file back if that fails. A running dockerd is told to read its\n" +
		"config again, which stops no container. Nothing is restarted without --restart.\n\n" +
		"On a node without NVIDIA's Container Toolkit it also makes Docker accept --gpus, Compose's GPU\n" +
		"syntax and the runtime name nvidia. --gpus works once dockerd has been restarted.",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "dry-run", Usage: "print the change as a diff, and make none"},
		&cli.BoolFlag{Name: "undo", Usage: "take the runtime out again; existing containers then start on plain runc"},
		&cli.BoolFlag{Name: "default-runtime", Usage: "also make it the runtime of containers that name none"},
		&cli.BoolFlag{Name: "restart", Usage: "restart containerd or CRI-O if they need it, and dockerd if that stops no container"},
		&cli.BoolFlag{Name: "desktop", Usage: "on the host, give shares and quotas to compositors and windows that draw with Vulkan too"},
		&cli.StringFlag{Name: "engine-config", Usage: "edit `FILE` in place of the engine's usual config"},
		&cli.BoolFlag{Name: "uninstalling", Hidden: true}, // for the packages' scripts
	},
	Action: func(c *cli.Context) error {
		engines, err := enginesToSetUp(c)
		if err != nil {
			return err
		}
		// A signal, or a closed pipe, must not come between a change and its roll-back.
		ctx, stop := signal.NotifyContext(c.Context, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGPIPE)
		defer stop()
		options := setup.Options{
			DryRun: c.Bool("dry-run"), Default: c.Bool("default-runtime"),
			Restart: c.Bool("restart"), Uninstalling: c.Bool("uninstalling"), Out: c.App.Writer,
		}
		var failed error
		if !c.Args().Present() || namesHost(c) {
			host := hostOf(paths(c))
			host.Desktop = c.Bool("desktop")
			change := host.Add
			if c.Bool("undo") {
				change = host.Undo
			}
			err := change(ctx, options)
			if err != nil {
				fmt.Fprintf(c.App.ErrWriter, "gpu-shared: host: %v\n", err)
			}
			if later := errors.Is(err, setup.ErrNoDriver) && len(engines) > 0; err != nil && !later {
				failed = cli.Exit("", 1)
			}
		}
		for _, engine := range engines {
			change := engine.Add
			if c.Bool("undo") {
				change = engine.Undo
			}
			if err := change(ctx, options); err != nil {
				fmt.Fprintf(c.App.ErrWriter, "gpu-shared: %s: %v\n", engine.Name, err)
				failed = cli.Exit("", 1)
			}
		}
		if options.Uninstalling && !options.DryRun {
			if err := setup.ListStandIns(ctx); err != nil {
				return err
			}
		}
		return failed
	},
}

func hostOf(paths limiter.Paths) setup.Host {
	return setup.Host{StateDir: paths.StateDir, FindDriver: paths.FindDriver}
}

func namesHost(c *cli.Context) bool {
	return strings.EqualFold(c.Args().First(), setup.HostName)
}

func enginesToSetUp(c *cli.Context) ([]*setup.Engine, error) {
	names := setup.Names
	if c.Args().Present() {
		name, err := oneArgument(c)
		if err != nil {
			return nil, err
		}
		names = []string{name}
	}
	switch {
	case namesHost(c) && (c.IsSet("engine-config") || c.Bool("default-runtime")):
		return nil, errors.New("--engine-config and --default-runtime are for an engine; leave them out")
	case c.Args().Present() && !namesHost(c) && c.Bool("desktop"):
		return nil, errors.New("--desktop is for the host; leave it out")
	case namesHost(c):
		return nil, nil
	case c.Bool("undo") && c.Bool("default-runtime"):
		return nil, errors.New("--undo takes out the default too; leave out --default-runtime")
	case c.IsSet("engine-config") && (!c.Args().Present() || c.String("engine-config") == ""):
		return nil, errors.New("--engine-config needs a file and its engine, as in `gpu-shared setup containerd --engine-config FILE`")
	}
	engines := make([]*setup.Engine, len(names))
	for i, name := range names {
		var err error
		if engines[i], err = setup.Open(name, c.String("engine-config")); err != nil {
			return nil, err
		}
	}
	if c.Args().Present() || c.Bool("undo") {
		return engines, nil
	}
	return slices.DeleteFunc(engines, func(e *setup.Engine) bool { return !e.Installed() }), nil
}
