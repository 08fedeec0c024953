package main

import (
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/doctor"
	"gpu-shared.io/gpu-shared/internal/text"
)

var doctorCommand = &cli.Command{
	Name:  "doctor",
	Usage: "check this node, and say how to mend what is wrong",
	Description: "Checks the config, our files, the kernel, the driver, the daemon, the cards and the engines, and then\n" +
		"makes a small allocation under a cap. The status is 1 if a check fails, and 0 if at most some warn.",
	Flags: []cli.Flag{
		&cli.BoolFlag{Name: "json", Usage: "print JSON"},
		&cli.BoolFlag{Name: "trial", Hidden: true}, // what the last check runs under the cap
	},
	Action: func(c *cli.Context) error {
		if c.Bool("trial") {
			return doctor.Allocate()
		}
		report, err := doctor.Examine(c.Context, paths(c), []string{"doctor", "--trial"})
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
	// Many findings quote a name, which would make text.Plain quote the whole.
	plain := func(s string) string {
		if strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) }) {
			return text.Plain(s)
		}
		return s
	}
	for _, f := range report.Findings {
		result := string(f.Result)
		if f.Result == doctor.Fail || f.Result == doctor.Warn {
			result = strings.ToUpper(result)
		}
		fmt.Fprintf(w, "%-5s %-11s %s\n", result, f.Check, plain(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(w, "%17s Fix: %s\n", "", plain(f.Fix))
		}
	}
}
