package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"os/user"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const nameColumns = 40

var statusCommand = &cli.Command{
	Name:        "status",
	Usage:       "show the GPUs, the shares and what enforces their caps, the queue, and the users",
	Description: "On a terminal it fits the width, and leaves out the columns that say nothing.",
	Flags: []cli.Flag{
		&cli.StringFlag{Name: "user", Usage: "show only the shares, requests and totals of `NAME`"},
		&cli.BoolFlag{Name: "wide", Usage: "show every column, as into a pipe"},
		jsonFlag,
	},
	Action: func(c *cli.Context) error {
		status, err := daemon(c).Status(c.Context)
		if err != nil {
			return describe.Error(err)
		}
		if c.IsSet("user") {
			if err := keepUser(&status, strings.TrimSpace(c.String("user"))); err != nil {
				return err
			}
		}
		if c.Bool("json") {
			return printJSON(c, status)
		}
		var s screen
		if width, _, err := term.GetSize(unix.Stdout); err == nil && !c.Bool("wide") {
			s.width = cmp.Or(width, 80)
		}
		_, err = io.WriteString(c.App.Writer, s.status(status))
		return err
	},
}

// keepUser leaves the cards' and the groups' totals whole, since they may be why a request waits.
func keepUser(status *client.Status, name string) error {
	var known []string
	for _, u := range status.Users {
		known = append(known, text.Plain(u.User))
	}
	other := func(user string) bool { return !strings.EqualFold(user, name) }
	status.Shares = slices.DeleteFunc(status.Shares, func(s client.ShareStatus) bool { return other(s.User) })
	status.Queue = slices.DeleteFunc(status.Queue, func(w client.Waiter) bool { return other(w.User) })
	status.Users = slices.DeleteFunc(status.Users, func(u client.UserStatus) bool { return other(u.User) })
	for i, g := range status.GPUs {
		status.GPUs[i].Outsiders = slices.DeleteFunc(g.Outsiders, func(p client.Process) bool { return other(p.User) })
	}
	if _, err := user.Lookup(strings.ToLower(name)); err != nil && len(status.Users) == 0 {
		if _, err := user.Lookup(name); err != nil {
			return fmt.Errorf("this node knows no user %.64q; those with a share or a request are: %s", name, cmp.Or(strings.Join(known, ", "), "none"))
		}
	}
	return nil
}

// screen lays out the status for a terminal, or in full if width is 0.
type screen struct {
	width int
	// lost means that a column had to go which said something.
	lost bool
}

func (s *screen) table(rows [][]string) string {
	if s.width > 0 {
		var lost bool
		rows, lost = describe.Fit(rows, s.width)
		s.lost = s.lost || lost
	}
	return text.Table(rows)
}

func (s *screen) line(format string, args ...any) string {
	return strings.Join(text.Wrap(fmt.Sprintf(format, args...), cmp.Or(s.width, math.MaxInt)), "\n") + "\n"
}

func (s *screen) status(status client.Status) string {
	out, fits := s.cards(status)+"\n"+s.shares(status)+"\n"+s.parking(status), "fits"
	if len(status.Queue) > 0 {
		out += "Queue:\n" + s.table(describe.Queue(status.Queue, time.Now(), nameColumns)) + "\n"
		fits += ", once the queue lets it,"
	}
	if len(status.Users) > 0 {
		out += s.table(describe.Users(status, nameColumns)) + "\n"
	}
	if out += s.outsiders(status); status.LargestFit > 0 {
		out += s.line("The largest request that %s is %v.", fits, status.LargestFit)
	} else {
		out += "No request fits now.\n"
	}
	if s.lost {
		out += s.line("`gpu-shared status --wide` shows more columns.")
	}
	return out
}

func row(cells ...any) (texts []string) {
	for _, cell := range cells {
		texts = append(texts, fmt.Sprint(cell))
	}
	return texts
}

func (s *screen) cards(status client.Status) string {
	rows, notes := [][]string{{"GPU", "NAME", "USABLE", "BOOKED", "OTHERS", "FREE", "BUSY", "STATE"}}, ""
	for _, g := range status.GPUs {
		state := "ok"
		if g.Unwatched != "" {
			state = "unwatched"
		}
		busy := "-"
		if n := len(g.Utilisation); n > 0 {
			busy = g.Utilisation[n-1].String()
		}
		name := g.Name
		if state = cmp.Or(g.Problem, state); s.width > 0 {
			name = devices.Short(name)
		}
		if s.width > 0 && g.Problem != "" {
			if state = describe.Closed(g); state != g.Problem {
				notes += s.line("GPU %d takes no new shares: %s.", g.Index, g.Problem)
			}
		}
		rows = append(rows, row(g.Index, name, g.Usable, g.Booked, g.Others, g.Free, busy, state))
		for _, warning := range describe.Warnings(g) {
			notes += s.line("GPU %d: %s.", g.Index, warning.Cause)
		}
	}
	if notes != "" {
		notes = "\n" + notes + "`gpu-shared doctor` says what to do.\n"
	}
	return s.table(rows) + notes
}

func (s *screen) shares(status client.Status) string {
	if len(status.Shares) == 0 {
		return "No shares.\n"
	}
	index := map[string]string{}
	for _, g := range status.GPUs {
		index[g.UUID] = fmt.Sprint(g.Index)
	}
	rows := [][]string{{"SHARE", "KIND", "NAME", "USER", "GPU", "CAP", "USED", "BORROWED", "PEAK", "PROCS", "PRIORITY", "GUARANTEE", "LIMIT", "GPU TIME", "THROTTLED", "ENFORCED BY"}}
	timed := slices.ContainsFunc(status.Shares, func(t client.ShareStatus) bool { return t.SecondsLeft != nil })
	if timed {
		rows[0] = append(rows[0], "TIME LEFT")
	}
	notes := ""
	for _, t := range status.Shares {
		name, left := describe.Name(t.Owner, nameColumns), "-"
		if t.SecondsLeft != nil {
			left = describe.Time(time.Duration(*t.SecondsLeft * float64(time.Second)))
		}
		if t.Draws && !t.Partitioned() && slices.ContainsFunc(status.Shares, func(other client.ShareStatus) bool { return hasTermsOfTime(other, &t.Share) }) {
			notes += s.line("%s (%s) uses Vulkan or OpenGL. That work is not throttled, so no compute, compute-limit or priority on its GPU holds for it.", name, t.ID)
		}
		for i, g := range t.GPUs {
			use := t.Use[i]
			if describe.IsUnused(t, i) {
				continue
			}
			rows = append(rows, row(t.ID, t.Owner.Kind.Word(), name, describe.Text(t.User, nameColumns/2), cmp.Or(index[g.UUID], g.UUID),
				describe.Cap(t, i), use.Memory, borrowed(g, use), use.Peak, use.Processes, cmp.Or(t.Priority, share.PriorityNormal),
				orDash(g.Compute), orDash(t.ComputeLimit), seconds(use.GPUSeconds), seconds(use.HeldSeconds), enforcedBy(t), left)[:len(rows[0])])
		}
	}
	return s.table(rows) + notes
}

// hasTermsOfTime reports whether a share asks anything of the time on one of another's cards.
func hasTermsOfTime(s client.ShareStatus, other *share.Share) bool {
	return slices.ContainsFunc(s.GPUs, func(g share.GPU) bool {
		return other.Cap(g.UUID) > 0 && (g.Compute > 0 || s.Priority.Rank() != 0 || s.ID == other.ID && s.ComputeLimit > 0)
	})
}

func (s *screen) parking(status client.Status) string {
	rows, notes := [][]string{{"SHARE", "NAME", "STATE", "IDLE", "PARK AFTER", "HOST MEMORY", "PARKS", "LAST WAKE"}}, ""
	for _, t := range status.Shares {
		if p := t.Parking; p != nil {
			name := describe.Name(t.Owner, nameColumns)
			rows = append(rows, row(t.ID, name, cmp.Or(describe.State(t), string(t.State)), seconds(math.Round(p.IdleSeconds)), seconds(t.ParkAfterSeconds),
				orDash(p.HostMemory), p.Parks, orDash(time.Duration(p.LastWakeSeconds*float64(time.Second)).Round(time.Millisecond))))
			if p.Obstacle != "" {
				notes += s.line("%s (%s) stays on its GPU: %s.", name, t.ID, text.Line(p.Obstacle))
			}
		}
	}
	if len(rows) == 1 {
		return ""
	}
	return s.line("Parking, with %v of %v host memory in use:", status.Parking.Used, status.Parking.Limit) + s.table(rows) + notes + "\n"
}

func borrowed(g share.GPU, use client.Use) string {
	if g.Limit == 0 {
		return "-"
	}
	return fmt.Sprintf("%v (limit %v)", use.Borrowed, g.Limit)
}

func orDash[T comparable](value T) string {
	var none T
	if value == none {
		return "-"
	}
	return fmt.Sprint(value)
}

func seconds(s float64) string {
	if s >= 100*time.Hour.Seconds() {
		return fmt.Sprintf("%.0fh", s/time.Hour.Seconds())
	}
	return orDash(time.Duration(s * float64(time.Second)).Round(100 * time.Millisecond))
}

// enforcedBy gives the state of a share that has no processes to enforce anything on.
func enforcedBy(s client.ShareStatus) string {
	if state := describe.State(s); state != "" {
		return "(" + state + ")"
	}
	if s.WholeCards {
		return "(whole cards)"
	}
	layers := make([]string, len(s.Layers))
	for i, layer := range s.Layers {
		if layers[i] = string(layer); layer == client.LayerMIG {
			layers[i] += " " + s.GPUs[0].Partition.Profile
		}
	}
	return cmp.Or(strings.Join(layers, ", "), "nothing")
}

func (s *screen) outsiders(status client.Status) string {
	rows := [][]string{{"GPU", "PID", "USER", "USED", "COMMAND"}}
	for _, g := range status.GPUs {
		for _, p := range g.Outsiders {
			rows = append(rows, row(g.Index, p.PID, describe.Text(p.User, nameColumns/2), p.Memory, describe.Text(p.Command, nameColumns)))
		}
	}
	if len(rows) == 1 {
		return ""
	}
	return "Processes with no share:\n" + s.table(rows) + "\n"
}
