// gpu-shared is the daemon, and the commands that speak to it.
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/sirupsen/logrus"
	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter"
	"gpu-shared.io/gpu-shared/limiter/client"
)

func main() {
	err := newApp().Run(os.Args)
	if err == nil {
		return
	}
	if message := err.Error(); message != "" {
		fmt.Fprintln(os.Stderr, "gpu-shared:", message)
	}
	if exit, ok := errors.AsType[cli.ExitCoder](err); ok {
		os.Exit(exit.ExitCode())
	}
	os.Exit(1)
}

func newApp() *cli.App {
	app := &cli.App{
		Name:    "gpu-shared",
		Usage:   "let containers and commands share NVIDIA GPUs safely",
		Version: layout.Version,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "config", Usage: "read settings from `FILE`", Value: layout.DefaultConfig, EnvVars: []string{layout.ConfigVariable}},
			&cli.StringFlag{Name: "state-dir", Usage: "keep the socket, ledger and pages in `DIR`", Value: layout.DefaultStateDir, EnvVars: []string{layout.StateDirVariable}},
			&cli.StringFlag{Name: "driver-root", Usage: "find NVIDIA's driver under `DIR`", Value: layout.DefaultDriverRoot, EnvVars: []string{layout.DriverRootVariable}},
			&cli.StringFlag{Name: "log-level", Usage: "log at `LEVEL`: error, warn, info, or debug, which tells what was decided and why", Value: "info", EnvVars: []string{layout.LogLevelVariable}},
		},
		Commands: []*cli.Command{
			daemonCommand,
			execCommand,
			statusCommand,
			topCommand,
			eventsCommand,
			historyCommand,
			setCommand,
			stopCommand,
			parkCommand,
			resumeCommand,
			cordonCommand,
			uncordonCommand,
			migCommand,
			doctorCommand,
			setupCommand,
			versionCommand,
			manualCommand,
		},
		Action: func(c *cli.Context) error {
			if c.Args().Present() {
				return fmt.Errorf("no command %q; `gpu-shared help` lists them", c.Args().First())
			}
			return cli.ShowAppHelp(c)
		},
		OnUsageError:   usageError,
		ExitErrHandler: func(*cli.Context, error) {}, // main reports it
	}
	for _, command := range app.Commands {
		command.HideHelpCommand = true
		if command.OnUsageError == nil {
			command.OnUsageError = usageError
		}
		if command.ArgsUsage == "" && len(command.Subcommands) == 0 {
			command.Before = noArguments
		}
	}
	return app
}

func usageError(c *cli.Context, err error, _ bool) error {
	return fmt.Errorf("%w; see `%s --help`", err, c.Command.HelpName)
}

func noArguments(c *cli.Context) error {
	if c.Args().Present() {
		return usageError(c, fmt.Errorf("unexpected argument %q", c.Args().First()), true)
	}
	return nil
}

// arguments gives a command's, and reads the flags between them, where urfave/cli stops.
func arguments(c *cli.Context) (args []string, err error) {
	set := flag.NewFlagSet(c.Command.Name, flag.ContinueOnError)
	set.SetOutput(io.Discard)
	for _, f := range c.Command.Flags {
		err = errors.Join(err, f.Apply(set))
	}
	for rest := c.Args().Slice(); len(rest) > 0 && err == nil; rest = set.Args() {
		args, err = append(args, rest[0]), set.Parse(rest[1:])
	}
	set.Visit(func(f *flag.Flag) { err = errors.Join(err, c.Set(f.Name, f.Value.String())) })
	if err != nil {
		return nil, usageError(c, err, true)
	}
	return args, nil
}

// oneArgument is arguments for a command that has been given at least one, and takes no more.
func oneArgument(c *cli.Context) (string, error) {
	args, err := arguments(c)
	if len(args) > 1 {
		err = usageError(c, fmt.Errorf("unexpected argument %q", args[1]), true)
	}
	return c.Args().First(), err
}

// paths reads the global flags. A variable that is set but empty counts as unset.
func paths(c *cli.Context) limiter.Paths {
	return limiter.Paths{
		Config:     cmp.Or(c.String("config"), layout.DefaultConfig),
		StateDir:   cmp.Or(c.String("state-dir"), layout.DefaultStateDir),
		DriverRoot: cmp.Or(c.String("driver-root"), layout.DefaultDriverRoot),
	}
}

// logger gives a log on stderr, at the level of the global flag.
func logger(c *cli.Context) (*logrus.Logger, error) {
	name := cmp.Or(strings.TrimSpace(c.String("log-level")), "info")
	level, err := logrus.ParseLevel(name)
	if err != nil {
		return nil, fmt.Errorf("%.64q is not a log level; write error, warn, info or debug", name)
	}
	log := logrus.New()
	log.SetLevel(level)
	log.SetFormatter(&logrus.TextFormatter{DisableColors: true, FullTimestamp: true})
	return log, nil
}

func daemon(c *cli.Context) *client.Client {
	return client.New(paths(c).StateDir)
}

var jsonFlag = &cli.BoolFlag{Name: "json", Usage: "print JSON, with sizes in bytes"}

func printJSON(c *cli.Context, value any) error {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(c.App.Writer, "%s\n", text.JSON(encoded))
	}
	return err
}
