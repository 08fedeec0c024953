package main

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os/user"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/history"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const maxLast = 10_000

var historyCommand = &cli.Command{
	Name:        "history",
	Usage:       "show the shares that have ended: who asked for what, and what they used",
	Description: "Shows the latest shares, and each user's totals over the whole history. It works while the daemon is stopped.",
	Flags: []cli.Flag{
		&cli.StringFlag{Name: "user", Usage: "show only the shares of `NAME`"},
		&cli.UintFlag{Name: "last", Usage: "list the latest `NUMBER` shares", Value: 20},
		&cli.BoolFlag{Name: "json", Usage: "print every share, or the --last ones, a JSON object a line, with sizes in bytes"},
	},
	Action: func(c *cli.Context) error {
		if c.Uint("last") > maxLast {
			return fmt.Errorf("--last may be %d at most; --json prints every share", maxLast)
		}
		out := bufio.NewWriterSize(c.App.Writer, 64<<10)
		report := &historyReport{latest: make([][]byte, c.Uint("last")), totals: map[string]*userTotal{}}
		wanted, asJSON := strings.TrimSpace(c.String("user")), c.Bool("json")
		everyLine := asJSON && !c.IsSet("last")
		read := history.Skim
		if asJSON {
			read = history.Read
		}
		var head history.Record
		damaged, err := read(layout.HistoryDir(paths(c).StateDir), func(line []byte) {
			if wanted != "" || !everyLine {
				history.DecodeHead(line, &head)
			}
			switch {
			case wanted != "" && !strings.EqualFold(head.User, wanted):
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
		if wanted != "" && report.count == 0 {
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

// historyReport keeps only what it will show, however long the history is.
type historyReport struct {
	count  int
	latest [][]byte // a ring
	totals map[string]*userTotal
}

type userTotal struct {
	shares, killed int
	// The last two are in byte-seconds.
	waited, gpuTime, booked, atPeak float64
}

func (h *historyReport) add(r *history.Record, line []byte) {
	if len(h.latest) > 0 {
		slot := &h.latest[h.count%len(h.latest)]
		*slot = append((*slot)[:0], line...)
	}
	h.count++
	t := h.totals[r.User]
	if t == nil {
		t = new(userTotal)
		h.totals[r.User] = t
	}
	t.shares++
	if r.Kills > 0 || r.End == history.Killed {
		t.killed++
	}
	t.waited += r.WaitSeconds
	t.gpuTime += r.GPUSeconds
	t.booked += r.Booked()
	t.atPeak += r.Booked() * float64(r.Peak) / float64(max(r.Cap, 1))
}

// last gives the latest lines, oldest first.
func (h *historyReport) last() (lines [][]byte) {
	for i := max(h.count-len(h.latest), 0); i < h.count; i++ {
		lines = append(lines, h.latest[i%len(h.latest)])
	}
	return lines
}

func (h *historyReport) write(w io.Writer) {
	if h.count == 0 {
		fmt.Fprintln(w, "No share has ended yet.")
		return
	}
	rows, hints := [][]string{{"ENDED", "USER", "NAME", "WAITED", "RAN", "CAP", "PEAK", "GPU TIME", "END", "COMMAND OR IMAGE"}}, []string{}
	for _, line := range h.last() {
		var r history.Record
		_ = json.Unmarshal(line, &r) // a field that a later release has changed stays empty
		name, end := describe.Text(r.Name, nameColumns), text.Plain(string(r.End))
		size := r.Cap.String()
		if r.Limit != 0 {
			size += fmt.Sprintf(" (borrowed %v, limit %v)", r.Borrowed, r.Limit)
		}
		ran := seconds(r.Seconds)
		if r.Parks > 0 {
			ran += fmt.Sprintf(" (parked %s with %v, waking %s)", seconds(r.ParkedSeconds), r.HostMemory, seconds(r.WakeSeconds))
		}
		if r.End == history.Exited && r.ExitStatus != nil {
			end = fmt.Sprint(end, " ", *r.ExitStatus)
		}
		if r.Kills > 0 && r.End != history.Killed {
			end += fmt.Sprintf(" (%d killed)", r.Kills)
		}
		rows = append(rows, row(r.Ended.Local().Format(time.DateTime), describe.Text(r.User, nameColumns), name, seconds(r.WaitSeconds), ran,
			size, r.Peak, seconds(r.GPUSeconds), end, text.Cut(text.Line(cmp.Or(r.Image, r.Command)), nameColumns)))
		if hint := fmt.Sprintf("%s asked for %v and used far less; memory=%v would have been enough.\n", name, r.Cap, r.Enough); r.Enough > 0 && !slices.Contains(hints, hint) {
			hints = append(hints, hint)
		}
	}
	if len(rows) > 1 {
		fmt.Fprintln(w, text.Table(rows))
	}
	if len(hints) > 0 {
		fmt.Fprintln(w, strings.Join(hints, ""))
	}
	rows = [][]string{{"USER", "SHARES", "KILLED", "WAITED", "GPU TIME", "BOOKED", "PEAK/CAP"}}
	for _, name := range slices.Sorted(maps.Keys(h.totals)) {
		t := h.totals[name]
		rows = append(rows, row(describe.Text(name, nameColumns), t.shares, t.killed, seconds(t.waited), seconds(t.gpuTime),
			fmt.Sprintf("%.1f Gi-hours", t.booked/float64(share.GiB)/time.Hour.Seconds()), fmt.Sprintf("%.0f%%", 100*t.atPeak/max(t.booked, 1))))
	}
	fmt.Fprintf(w, "Totals of all %d shares:\n%s", h.count, text.Table(rows))
}
