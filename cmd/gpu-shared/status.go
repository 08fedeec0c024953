package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const nameColumns = 40

var statusCommand = &cli.Command{
	Name:  "status",
	Usage: "show the GPUs, the shares and what enforces their caps, the queue, and the users",
	Flags: []cli.Flag{jsonFlag},
	Action: func(c *cli.Context) error {
		status, err := daemon(c).Status(c.Context)
		if err != nil {
			return describe.Error(err)
		}
		if c.Bool("json") {
			return printJSON(c, status)
		}
		_, err = io.WriteString(c.App.Writer, statusText(status))
		return err
	},
}

func statusText(status client.Status) string {
	fit := "No request fits now.\n"
	if status.LargestFit > 0 {
		fit = fmt.Sprintf("The largest request that fits is %v.\n", status.LargestFit)
	}
	tables := cardTable(status) + "\n" + shareTable(status) + "\n" + parkingTable(status)
	if len(status.Queue) > 0 {
		tables += "Queue:\n" + text.Table(describe.Queue(status.Queue, time.Now(), nameColumns)) + "\n"
		fit = strings.Replace(fit, "fits is", "fits, once the queue lets it, is", 1)
	}
	if len(status.Users) > 0 {
		tables += text.Table(describe.Users(status.Users, nameColumns)) + "\n"
	}
	return tables + outsiderTable(status) + fit
}

func row(cells ...any) (texts []string) {
	for _, cell := range cells {
		texts = append(texts, fmt.Sprint(cell))
	}
	return texts
}

func cardTable(status client.Status) string {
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
		rows = append(rows, row(g.Index, g.Name, g.Usable, g.Booked, g.Others, g.Free, busy, cmp.Or(g.Problem, state)))
		for _, warning := range describe.Warnings(g) {
			notes += fmt.Sprintf("GPU %d: %s.\n", g.Index, warning.Cause)
		}
	}
	if notes != "" {
		notes = "\n" + notes + "`gpu-shared doctor` says what to do.\n"
	}
	return text.Table(rows) + notes
}

func shareTable(status client.Status) string {
	if len(status.Shares) == 0 {
		return "No shares.\n"
	}
	index := map[string]string{}
	for _, g := range status.GPUs {
		index[g.UUID] = fmt.Sprint(g.Index)
	}
	rows := [][]string{{"SHARE", "KIND", "NAME", "USER", "GPU", "CAP", "USED", "BORROWED", "PEAK", "PROCS", "PRIORITY", "GUARANTEE", "LIMIT", "GPU TIME", "THROTTLED", "ENFORCED BY"}}
	for _, s := range status.Shares {
		name := describe.Name(s.Owner, nameColumns)
		for i, g := range s.GPUs {
			use := s.Use[i]
			if describe.IsUnused(s, i) {
				continue
			}
			rows = append(rows, row(s.ID, s.Owner.Kind.Word(), name, describe.Text(s.User, nameColumns/2), cmp.Or(index[g.UUID], g.UUID),
				describe.Cap(s, i), use.Memory, borrowed(g, use), use.Peak, use.Processes, cmp.Or(s.Priority, share.PriorityNormal),
				orDash(g.Compute), orDash(s.ComputeLimit), seconds(use.GPUSeconds), seconds(use.HeldSeconds), enforcedBy(s)))
		}
	}
	return text.Table(rows)
}

func parkingTable(status client.Status) string {
	rows, notes := [][]string{{"SHARE", "NAME", "STATE", "IDLE", "PARK AFTER", "HOST MEMORY", "PARKS", "LAST WAKE"}}, ""
	for _, s := range status.Shares {
		if p := s.Parking; p != nil {
			name := describe.Name(s.Owner, nameColumns)
			rows = append(rows, row(s.ID, name, cmp.Or(describe.State(s), string(s.State)), seconds(math.Round(p.IdleSeconds)), seconds(s.ParkAfterSeconds),
				orDash(p.HostMemory), p.Parks, orDash(time.Duration(p.LastWakeSeconds*float64(time.Second)).Round(time.Millisecond))))
			if p.Obstacle != "" {
				notes += fmt.Sprintf("%s (%s) stays on its GPU: %s.\n", name, s.ID, text.Line(p.Obstacle))
			}
		}
	}
	if len(rows) == 1 {
		return ""
	}
	return fmt.Sprintf("Parking, with %v of %v host memory in use:\n%s%s\n", status.Parking.Used, status.Parking.Limit, text.Table(rows), notes)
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

func outsiderTable(status client.Status) string {
	rows := [][]string{{"GPU", "PID", "USER", "USED", "COMMAND"}}
	for _, g := range status.GPUs {
		for _, p := range g.Outsiders {
			rows = append(rows, row(g.Index, p.PID, describe.Text(p.User, nameColumns/2), p.Memory, describe.Text(p.Command, nameColumns)))
		}
	}
	if len(rows) == 1 {
		return ""
	}
	return "Processes with no share:\n" + text.Table(rows) + "\n"
}
