// Package hook does gpu-shared's part at each stage of a container's life.
package hook

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/shim"
)

// Run runs one hook, under the name that the program was called by. Running
// containers hold these command lines in their specs, so none may ever change.
func Run(ctx context.Context, name string, args []string, stdin io.Reader, stdout io.Writer) error {
	switch {
	case filepath.Base(name) == toolkit.Hook:
		return standIn(ctx, args, stdin)
	case len(args) == 1 && args[0] == "precreate":
		return precreate(ctx, stdin, stdout)
	case len(args) == 2 && args[0] == "refuse":
		return errors.New(args[1])
	case len(args) == 1 && args[0] == "prestart":
		return reported(ctx, stdin, func(state specs.State) error { return prestart(ctx, state) })
	case len(args) == 2 && args[0] == "bind":
		return reported(ctx, stdin, func(state specs.State) error { return bind(ctx, share.ID(args[1]), state) })
	case len(args) == 1 && args[0] == "check":
		return reported(ctx, stdin, check)
	case len(args) == 2 && args[0] == "release":
		poststop(ctx, share.ID(args[1]), stdin)
		return nil
	case len(args) == 4 && args[0] == "await-restart": // poststop's own child
		awaitRestart(ctx, share.ID(args[1]), args[2], args[3])
		return nil
	default:
		return errors.New("a container runtime runs this program, as: precreate | prestart | bind SHARE | check | release SHARE")
	}
}

// reported runs a stage on the container's state in stdin, and records its failure as an event.
func reported(ctx context.Context, stdin io.Reader, stage func(specs.State) error) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	if err = stage(state); err != nil {
		spec, _ := readSpec(state.Bundle) // only for the container's name
		shim.Refused(ctx, spec, state.ID, err)
	}
	return err
}

// bind runs at createRuntime, when the container's first process is in its cgroup.
func bind(ctx context.Context, id share.ID, state specs.State) error {
	if shim.InPod(state.Annotations) {
		return bindInPod(ctx, id, state)
	}
	return bindContainer(ctx, id, state, client.Binding{})
}

// bindContainer waits for a restarting daemon, which keeps the share. To bind twice does no harm.
func bindContainer(ctx context.Context, id share.ID, state specs.State, binding client.Binding) (err error) {
	binding.PID, binding.Container = state.Pid, state.ID
	logrus.Debugf("binding share %q to container %.12q, whose first process is %d", id, state.ID, state.Pid)
	daemon := client.New(layout.StateDir())
	retry.For(ctx, 45*time.Second, 50*time.Millisecond, func() bool {
		err = daemon.Bind(ctx, id, binding)
		return shim.Answered(err)
	})
	return err
}

// readSpec gives a spec that has a process, and a root whose path is absolute.
func readSpec(bundle string) (*specs.Spec, error) {
	data, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err != nil {
		return nil, err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return nil, fmt.Errorf("reading the container's spec: %w", err)
	}
	if spec.Root == nil || spec.Process == nil {
		return nil, errors.New("the container's spec has no root or no process")
	}
	if !filepath.IsAbs(spec.Root.Path) {
		spec.Root.Path = filepath.Join(bundle, spec.Root.Path)
	}
	return &spec, nil
}

func readState(stdin io.Reader) (state specs.State, err error) {
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return state, fmt.Errorf("reading the container's state from stdin: %w", err)
	}
	return state, nil
}
