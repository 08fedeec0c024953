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

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/hook/internal/cover"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Run runs one hook, with the container's state on stdin. Running containers
// hold these command lines in their specs, so none may ever change.
func Run(ctx context.Context, args []string, stdin io.Reader) error {
	switch {
	case len(args) == 2 && args[0] == "bind":
		return bind(ctx, share.ID(args[1]), stdin)
	case len(args) == 1 && args[0] == "check":
		return check(stdin)
	case len(args) == 2 && args[0] == "release":
		// Only a hint, and a container must be able to stop with the daemon away.
		_ = client.New(layout.StateDir()).Release(ctx, share.ID(args[1]))
		return nil
	default:
		return errors.New("a container runtime runs this program, as: bind SHARE | check | release SHARE")
	}
}

// bind runs at createRuntime, when the container's first process is in its cgroup.
func bind(ctx context.Context, id share.ID, stdin io.Reader) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	return client.New(layout.StateDir()).Bind(ctx, id, client.Binding{PID: state.Pid, Container: state.ID})
}

// check runs last at createContainer, in the container's mount namespace but before its root changes.
func check(stdin io.Reader) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	data, err := os.ReadFile(filepath.Join(state.Bundle, "config.json"))
	if err != nil {
		return err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return fmt.Errorf("reading the container's spec: %w", err)
	}
	if spec.Root == nil || spec.Process == nil {
		return errors.New("the container's spec has no root or no process")
	}
	root := spec.Root.Path
	if !filepath.IsAbs(root) {
		root = filepath.Join(state.Bundle, root)
	}
	return cover.Root(root, spec.Process)
}

func readState(stdin io.Reader) (state specs.State, err error) {
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return state, fmt.Errorf("reading the container's state from stdin: %w", err)
	}
	return state, nil
}
