package allocator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"time"

	"gpu-shared.io/gpu-shared/internal/allocation"
)

// ServeShim answers the shim's allocation.Admit, until ctx ends.
func (a *Allocator) ServeShim(ctx context.Context, stateDir string) error {
	socket := allocation.Socket(stateDir)
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err == nil {
		err = os.Chmod(socket, 0o600)
	}
	if err != nil {
		return fmt.Errorf("listening for the shim: %w", err)
	}
	routes := http.NewServeMux()
	routes.HandleFunc("POST "+allocation.Route+"{uid}", func(w http.ResponseWriter, r *http.Request) {
		if err := a.admit(r.Context(), r.PathValue("uid")); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
		}
	})
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// admit books a joint allocation early, because a container that shares it may
// start before the one that has the limit, and kubelet only tells us of that one.
func (a *Allocator) admit(ctx context.Context, uid string) error {
	return a.prepare(ctx, func(entries []entry) (job, error) {
		j, err := a.jobFor(uid, entries)
		switch {
		case err != nil:
			return j, err
		case !a.AnyClass && !underClass(j.pod):
			return j, fmt.Errorf("gpu-shared.io annotations take effect only with `runtimeClassName: %s`; add that, or remove them", runtimeClass)
		case len(j.allocations) == 0 && allocation.AsksForGPU(j.annotations):
			return j, allocation.Missing(a.Config, j.annotations)
		case len(j.allocations) == 0 && len(j.pod.Spec.ResourceClaims) > 0:
			j.notes = append(j.notes, "the pod's gpu-shared.io annotations do not apply to its claims; give those parameters instead")
		case len(j.allocations) == 0: // a step with no GPU, in a pipeline that annotates them all
		case len(j.annotations.Containers) > 0:
			j.due = &j.allocations[0]
		}
		return j, nil
	})
}
