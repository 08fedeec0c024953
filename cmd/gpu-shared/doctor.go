package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/doctor"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
)

var doctorCommand = &cli.Command{
	Name:  "doctor",
	Usage: "check this node, and say how to fix what is wrong",
	Description: "Checks the config, our files, the kernel, the driver, the daemon, the GPUs, the host and the engines, and\n" +
		"then makes a small CUDA allocation under a cap. It exits with 1 if a check fails; warnings alone give 0.",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "json", Usage: "print JSON"},
		&cli.BoolFlag{Name: "trial", Hidden: true}, // what the last check runs under the cap
		&cli.BoolFlag{Name: "trial-host", Hidden: true},
	},
	Action: func(c *cli.Context) error {
		if c.Bool("trial") {
			return doctor.Allocate()
		}
		if c.Bool("trial-host") {
			inShare, err := doctor.StartBare()
			if inShare {
				fmt.Fprintln(c.App.Writer, "in a share")
			}
			return err
		}
		where := paths(c)
		if !c.IsSet("driver-root") {
			if status, err := client.New(where.StateDir).Status(c.Context); err == nil {
				where.DriverRoot = cmp.Or(status.DriverRoot, where.DriverRoot)
			}
		}
		report, err := doctor.Examine(c.Context, where)
		if err != nil {
			return err
		}
		if c.Bool("json") {
			err = printJSON(c, report)
		} else {
			printReport(c.App.Writer, report)
		}
		if err == nil && !report.OK {
			return cli.Exit("", 1)
		}
		return err
	},
}

func printReport(w io.Writer, report doctor.Report) {
	for _, f := range report.Findings {
		result := string(f.Result)
		if f.Result == doctor.Fail || f.Result == doctor.Warn {
			result = strings.ToUpper(result)
		}
		fmt.Fprintf(w, "%-5s %-11s %s\n", result, f.Check, text.Line(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(w, "%17s Fix: %s\n", "", text.Line(f.Fix))
		}
	}
}
