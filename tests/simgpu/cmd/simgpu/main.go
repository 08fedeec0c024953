// Command simgpu runs a command on a node of simulated NVIDIA cards.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const usage = `usage: simgpu run [OPTION...] MODEL[,MODEL...] -- COMMAND...

Runs COMMAND with a simulated NVIDIA driver, and returns its status.
Models: p4, t4, rtx2080ti, rtx6000, a30, a100, h100; a100+mig starts in MIG mode.

`

// As with env(1) and docker run, the simulator's own failures have statuses of their own.
const (
	statusFailed    = 125
	statusCannotRun = 126
	statusNotFound  = 127
)

type options struct {
	config  simgpu.Config
	tune    func(*simgpu.Knobs)
	proc    bool
	command []string
}

func parse(args []string) (*options, error) {
	o := &options{}
	flags := flag.NewFlagSet("simgpu", flag.ContinueOnError)
	flags.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flags.PrintDefaults()
	}
	flags.BoolVar(&o.config.Instant, "instant", false, "allocations and launches cost next to nothing")
	flags.BoolVar(&o.config.Shuffled, "shuffled", false, "CUDA's ordinals and device minors run against NVML's indexes")
	flags.BoolVar(&o.config.CgroupLimits, "cgroup-limits", false, "the driver has cgroup memory limits")
	flags.BoolVar(&o.proc, "proc", false, "show /proc/driver/nvidia-caps, in a new mount namespace (needs root)")
	flags.StringVar(&o.config.NvidiaSMI, "nvidia-smi", "", "put the nvidia-smi at `PATH` in the driver root")
	flags.Func("without", "the driver lacks these `SYMBOLS`, separated by commas", func(list string) error {
		o.config.Without = append(o.config.Without, strings.Fields(strings.ReplaceAll(list, ",", " "))...)
		return nil
	})
	realCosts := flags.Bool("real-costs", false, "NVML's calls take as long as on a real card")
	contextMiB := flags.Uint("context-mib", 0, "what a context costs (default: by model)")
	returnDelay := flags.Duration("return-delay", 0, "how long a dead process keeps its memory (default 100ms)")
	o.tune = func(k *simgpu.Knobs) {
		if *realCosts {
			k.SetRealCosts()
		}
		flags.Visit(func(f *flag.Flag) {
			switch f.Name {
			case "context-mib":
				k.SetContextCost(min(uint64(*contextMiB), 1<<24) * simgpu.MiB)
			case "return-delay":
				k.ReturnDelay = *returnDelay
			}
		})
	}

	verb := len(args) > 0 && args[0] == "run"
	if verb {
		args = args[1:]
	}
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if !verb || flags.NArg() < 3 || flags.Arg(1) != "--" {
		flags.Usage()
		return nil, errors.New("no models or no command")
	}
	o.config.Models, o.command = flags.Arg(0), flags.Args()[2:]
	return o, nil
}

func main() {
	o, err := parse(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil { // the usage has been printed
		os.Exit(statusFailed)
	}
	status, err := simulate(o)
	if err != nil {
		fmt.Fprintln(os.Stderr, "simgpu:", err)
	}
	os.Exit(status)
}

func simulate(o *options) (int, error) {
	signals := catchSignals() // from here on, no signal leaves a driver root behind
	self, err := os.Executable()
	if err != nil {
		return statusFailed, err
	}
	o.config.LibDir = filepath.Join(filepath.Dir(self), "../simgpu")
	if _, err := os.Stat(filepath.Join(o.config.LibDir, "libGLX_nvidia.so")); err == nil {
		o.config.Vulkan = filepath.Join(filepath.Dir(self), "../tools/vulkan")
	}
	node, err := simgpu.Start(o.config)
	if err != nil {
		return statusFailed, err
	}
	node.Tune(o.tune)
	status, err := run(node, o, signals)
	return status, errors.Join(err, node.Close())
}
