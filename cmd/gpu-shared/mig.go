package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/describe"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var migCommand = &cli.Command{
	Name:  "mig",
	Usage: "show MIG partitions, or turn MIG on or off",
	Subcommands: []*cli.Command{
		{Name: "list", Usage: "show each GPU's MIG mode and partitions", Flags: []cli.Flag{jsonFlag}, Before: noArguments, OnUsageError: usageError, Action: listMIG},
		migModeCommand("enable", "put an idle card into MIG mode", true),
		migModeCommand("disable", "take an idle card out of MIG mode", false),
	},
	Action: func(c *cli.Context) error {
		if c.Args().Present() {
			return usageError(c, fmt.Errorf("no command %q", c.Args().First()), true)
		}
		return cli.ShowSubcommandHelp(c)
	},
}

func migModeCommand(name, usage string, enabled bool) *cli.Command {
	return &cli.Command{
		Name: name, Usage: usage, ArgsUsage: "GPU", OnUsageError: usageError,
		Description: "GPU is an index or a UUID. This never resets a GPU. If the change needs a reset, it says so and fails.",
		Action: func(c *cli.Context) error {
			if c.NArg() != 1 {
				return fmt.Errorf("mig %s needs one GPU, as in `gpu-shared mig %[1]s 0`", name)
			}
			g, err := daemon(c).SetMIGMode(c.Context, c.Args().First(), enabled)
			if err != nil {
				return err
			}
			if g.MIG == nil || g.MIG.Enabled != enabled {
				return fmt.Errorf("GPU %d changes its mode only at a reset, which gpu-shared never does. Reboot; or stop the daemon "+
					"and whatever else uses the GPU, run `nvidia-smi --gpu-reset -i %[1]d`, and start them again", g.Index)
			}
			fmt.Fprintf(c.App.Writer, "GPU %d (%s): %s\n", g.Index, g.Name, migMode(g.MIG))
			return nil
		},
	}
}

func listMIG(c *cli.Context) error {
	status, err := daemon(c).Status(c.Context)
	if err != nil {
		return describe.Error(err)
	}
	if c.Bool("json") {
		return printJSON(c, status.GPUs)
	}
	table := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
	for _, g := range status.GPUs {
		fmt.Fprintf(table, "GPU %d (%s): %s\n", g.Index, g.Name, migMode(g.MIG))
		if g.MIG != nil && g.MIG.Enabled {
			fmt.Fprintf(table, "  %s\n", drawSlices(g.MIG))
			printPartitions(table, g.MIG, status.Shares)
		}
	}
	return table.Flush()
}

func migMode(m *client.MIGStatus) string {
	switch {
	case m == nil:
		return "no MIG"
	case m.Enabled && m.Pending:
		return "MIG on, and off from its next reset"
	case m.Enabled:
		return "MIG on"
	case m.Pending:
		return "MIG off, and on from its next reset"
	default:
		return "MIG off"
	}
}

// drawSlices gives a bar with a cell for each memory slice, and each partition across its cells.
func drawSlices(m *client.MIGStatus) string {
	const cell = 9
	count := 0
	for _, p := range m.Profiles {
		count = max(count, p.Size)
	}
	var bar strings.Builder
	for slice := 0; slice < count; {
		label, size := ".", 1
		if i := slices.IndexFunc(m.Partitions, func(p client.PartitionStatus) bool { return p.Start == slice }); i >= 0 {
			label, size = m.Partitions[i].Profile, max(m.Partitions[i].Size, 1)
		}
		width := size*cell - 1
		fmt.Fprintf(&bar, "|%-*.*s", width, width, strings.Repeat(" ", max(width-len(label), 0)/2)+label)
		slice += size
	}
	return bar.String() + "|"
}

func printPartitions(w io.Writer, m *client.MIGStatus, shares []client.ShareStatus) {
	owners := map[share.ID]string{}
	for _, s := range shares {
		owners[s.ID] = fmt.Sprintf("%v (share %s)", s.Owner, s.ID)
	}
	for i, p := range m.Partitions {
		if i == 0 {
			fmt.Fprintln(w, "  SLICE\tPROFILE\tMEMORY\tMADE BY\tUSED BY")
		}
		maker, idle := "gpu-shared", "nobody"
		if p.Foreign {
			maker = "someone else"
		}
		if p.Busy {
			idle = "a process with no share"
		}
		fmt.Fprintf(w, "  %d\t%s\t%v\t%s\t%s\n", p.Start, p.Profile, p.Memory, maker, cmp.Or(owners[p.Share], idle))
	}
}
