package hook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const useOurRuntime = "add --runtime gpu-shared (in Compose, `runtime: gpu-shared`), or run `gpu-shared setup docker --default-runtime` once"

// standIn runs under the name of NVIDIA's hook, which dockerd adds for --gpus.
// Our runtime takes that hook out of the containers that it serves, so this one
// runs on another. It is handed to NVIDIA's toolkit if that has been installed
// since, and is otherwise refused: it must not start without its GPUs or its cap.
func standIn(ctx context.Context, args []string, stdin io.Reader) error {
	theirs := toolkit.FindHook(os.Environ())
	if !slices.Contains(args, "prestart") {
		return handOver(theirs, args, stdin)
	}
	var seen bytes.Buffer // for NVIDIA's hook to read again
	return reported(ctx, io.TeeReader(stdin, &seen), func(state specs.State) error {
		spec, err := readSpec(state.Bundle)
		if err != nil {
			return err
		}
		if err := mayRunWithoutUs(spec, theirs != ""); err != nil || theirs == "" {
			return err
		}
		return handOver(theirs, args, &seen)
	})
}

func handOver(theirs string, args []string, stdin io.Reader) error {
	if theirs == "" {
		return errors.New("NVIDIA's Container Toolkit is not installed; this is gpu-shared's stand-in for its hook, which only dockerd runs")
	}
	cmd := exec.Command(theirs, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("NVIDIA's %s failed: %w", theirs, err)
	}
	return nil
}

// mayRunWithoutUs says what a container would lack if it started on another runtime.
func mayRunWithoutUs(spec *specs.Spec, hasToolkit bool) error {
	switch strings.ToLower(strings.TrimSpace(toolkit.Variable(spec.Process.Env, "NVIDIA_VISIBLE_DEVICES"))) {
	case "", "void", "none":
		return nil // it wants no card
	}
	if !hasToolkit {
		return errors.New("the container asks for GPUs, but on a node without NVIDIA's Container Toolkit only the runtime gpu-shared can give them; " + useOurRuntime)
	}
	if request, err := share.Parse(spec.Annotations, spec.Process.Env); (err != nil || !request.IsZero()) && !hasOurPrestart(spec) {
		return errors.New("the container asks for a share, which its runtime would ignore; " + useOurRuntime)
	}
	return nil
}

func hasOurPrestart(spec *specs.Spec) bool {
	//nolint:staticcheck // prestart is deprecated, and is where the manual puts our hook
	return spec.Hooks != nil && slices.ContainsFunc(slices.Concat(spec.Hooks.Prestart, spec.Hooks.CreateRuntime), func(h specs.Hook) bool {
		return filepath.Base(h.Path) == layout.HookProgram
	})
}
