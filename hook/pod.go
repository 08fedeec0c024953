package hook

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/shim"
)

// bindInPod is bind with what only a pod's spec can tell.
func bindInPod(ctx context.Context, id share.ID, state specs.State) error {
	spec, err := readSpec(state.Bundle)
	if err != nil {
		return err
	}
	if read, allocated := os.LookupEnv(layout.ReadVariable); allocated {
		if names := unread(spec.Process.Env, strings.Split(read, ",")); len(names) > 0 {
			shim.Warn(ctx, spec, state.ID, fmt.Sprintf("%s had no effect. A share from a resource limit is booked before the container exists, "+
				"so only values under its `env` count, and not envFrom, valueFrom or the image's; a claim takes parameters instead", strings.Join(names, ", ")))
		}
	}
	// Neither a CDI device nor an NRI plugin can be sure to take another plugin's devices away.
	return bindContainer(ctx, id, state, client.Binding{TerminationLog: terminationLog(spec), Minors: shim.GivenMinors(spec)})
}

// unread gives the variables that are part of a request, or slips for one, and are not among read.
func unread(env, read []string) (names []string) {
	for _, entry := range env {
		name, _, _ := strings.Cut(entry, "=")
		if r, err := share.Parse(nil, []string{entry}); (err != nil || !r.IsZero()) && !slices.Contains(read, name) {
			names = append(names, fmt.Sprintf("%.64q", name))
		}
	}
	return names
}

// terminationLog finds kubelet's file for the container's last words, in pods/UID/containers/NAME. Tekton's must hold its own JSON.
func terminationLog(spec *specs.Spec) string {
	for _, m := range spec.Mounts {
		containers := filepath.Dir(filepath.Dir(m.Source))
		if filepath.Base(containers) == "containers" && filepath.Base(filepath.Dir(filepath.Dir(containers))) == "pods" && m.Destination != "/tekton/termination" {
			return m.Source
		}
	}
	return ""
}
