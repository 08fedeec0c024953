package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os/user"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const maxLast = 10_000

var historyCommand = &cli.Command{
	Name:        "history",
	Usage:       "show the shares that have ended: who asked for what, and what they used",
	Description: "Shows the latest shares, and the totals by user and by model of GPU. It works while the daemon is stopped.",
	Flags: []cli.Flag{
		&cli.StringFlag{Name: "user", Usage: "show only the shares of `NAME`"},
		&cli.StringFlag{Name: "since", Usage: "count only the shares that ended in the last `TIME`, like 7d, or since a date like 2026-09-01"},
		&cli.UintFlag{Name: "last", Usage: "list the latest `NUMBER` shares", Value: 20},
		&cli.BoolFlag{Name: "json", Usage: "print every share, or the --last ones, a JSON object a line, with sizes in bytes"},
	},
	Action: func(c *cli.Context) error {
		if c.Uint("last") > maxLast {
			return fmt.Errorf("--last may be %d at most; --json prints every share", maxLast)
		}
		var since time.Time
		if c.IsSet("since") {
			var err error
			if since, err = parseSince(c.String("since")); err != nil {
				return err
			}
		}
		out := bufio.NewWriterSize(c.App.Writer, 64<<10)
		report := &historyReport{latest: make([][]byte, c.Uint("last")), totals: map[string]*userTotal{}, since: since}
		wanted, asJSON := strings.TrimSpace(c.String("user")), c.Bool("json")
		everyLine := asJSON && !c.IsSet("last")
		read := history.Skim
		if asJSON {
			read = history.Read
		}
		var head history.Record
		known := false
		damaged, err := read(layout.HistoryDir(paths(c).StateDir), func(line []byte) {
			if wanted != "" || !everyLine || !since.IsZero() {
				history.DecodeHead(line, &head)
			}
			theirs := strings.EqualFold(head.User, wanted)
			known = known || theirs
			switch {
			case wanted != "" && !theirs, head.Ended.Before(since):
			case everyLine:
				report.count++
				_, _ = out.Write(text.JSON(line)) // Flush gives the error
			default:
				report.add(&head, line)
			}
		})
		if errors.Is(err, fs.ErrPermission) {
			return fmt.Errorf("%w; only root and the group %s may read the history", err, layout.Group)
		} else if err != nil {
			return err
		}
		if wanted != "" && !known {
			if _, err := user.Lookup(wanted); err != nil {
				return fmt.Errorf("neither the history nor this node knows a user %.64q; `gpu-shared history` lists the users", wanted)
			}
		}
		if damaged > 0 {
			fmt.Fprintf(c.App.ErrWriter, "gpu-shared: warning: damaged lines, as a crash can leave, were passed over: %d\n", damaged)
		}
		if !asJSON {
			report.write(out)
		} else if !everyLine {
			_, _ = out.Write(text.JSON(bytes.Join(report.last(), nil)))
		}
		return out.Flush()
	},
}

func parseSince(s string) (time.Time, error) {
	if date, err := time.ParseInLocation(time.DateOnly, strings.TrimSpace(s), time.Local); err == nil {
		return date, nil
	}
	ago, err := share.ParseTime(s)
	if err != nil {
		return time.Time{}, fmt.Errorf("--since %.64q: %w; or a date like 2026-09-01", s, err)
	}
	return time.Now().Add(-ago), nil
}
