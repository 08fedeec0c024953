package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
)

var statusCommand = &cli.Command{
	Name:  "status",
	Usage: "show the cards, the shares and what holds them",
	Flags: []cli.Flag{jsonFlag},
	Action: func(c *cli.Context) error {
		status, err := daemon(c).Status(c.Context)
		if err != nil {
			return err
		}
		if c.Bool("json") {
			return printJSON(c, status)
		}
		table := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
		printCards(table, status)
		printShares(table, status)
		printOutsiders(table, status)
		if status.LargestFit > 0 {
			fmt.Fprintf(table, "\nThe largest request that fits is %v.\n", status.LargestFit)
		} else {
			fmt.Fprintln(table, "\nNo request fits now.")
		}
		return table.Flush()
	},
}

func printCards(w io.Writer, status client.Status) {
	fmt.Fprintln(w, "GPU\tNAME\tUSABLE\tBOOKED\tOTHERS\tFREE\tSTATE")
	for _, g := range status.GPUs {
		fmt.Fprintf(w, "%d\t%s\t%v\t%v\t%v\t%v\t%s\n", g.Index, g.Name, g.Usable, g.Booked, g.Others, g.Free, cmp.Or(g.Problem, "ok"))
	}
}

func printShares(w io.Writer, status client.Status) {
	if len(status.Shares) == 0 {
		fmt.Fprintln(w, "\nNo shares.")
		return
	}
	index := map[string]string{}
	for _, g := range status.GPUs {
		index[g.UUID] = fmt.Sprint(g.Index)
	}
	fmt.Fprintln(w, "\nSHARE\tKIND\tNAME\tGPU\tCAP\tUSED\tPEAK\tPROCS\tCOMPUTE\tLIMIT\tGPU TIME\tWAITED\tHELD BY")
	for _, s := range status.Shares {
		name := text.Plain(cmp.Or(s.Owner.Name, fmt.Sprintf("%.12s", s.Owner.ID)))
		for i, g := range s.GPUs {
			use := s.Use[i]
			fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%v\t%v\t%v\t%d\t%s\t%s\t%s\t%s\t%s\n",
				s.ID, s.Owner.Kind, name, cmp.Or(index[g.UUID], g.UUID), g.Cap, use.Memory, use.Peak, use.Processes,
				orDash(g.Compute), orDash(s.ComputeLimit), seconds(use.GPUSeconds), seconds(use.HeldSeconds), heldBy(s))
		}
	}
}

func orDash[T interface {
	comparable
	fmt.Stringer
}](value T) string {
	var none T
	if value == none {
		return "-"
	}
	return value.String()
}

func seconds(s float64) string {
	return orDash(time.Duration(s * float64(time.Second)).Round(100 * time.Millisecond))
}

func heldBy(s client.ShareStatus) string {
	if !s.Bound {
		return "(not started)"
	}
	layers := make([]string, len(s.Layers))
	for i, layer := range s.Layers {
		layers[i] = string(layer)
	}
	if s.Partitioned() {
		layers[0] += " " + s.GPUs[0].Partition.Profile
	}
	return strings.Join(layers, ", ")
}

func printOutsiders(w io.Writer, status client.Status) {
	heading := "\nWith no share:\nGPU\tPID\tUSED\tCOMMAND\n"
	for _, g := range status.GPUs {
		for _, p := range g.Outsiders {
			fmt.Fprintf(w, "%s%d\t%d\t%v\t%s\n", heading, g.Index, p.PID, p.Memory, cmp.Or(text.Plain(p.Command), "?"))
			heading = ""
		}
	}
}
