package allocator

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"slices"
	"sync/atomic"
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
	return a.prepare(ctx, nil, func(entries []entry) (job, error) {
		j, err := a.jobFor(uid, entries)
		switch {
		case err != nil:
			return j, err
		case len(j.allocations) == 0 && allocation.AsksForGPU(j.annotations) && len(j.pod.Spec.ResourceClaims) == 0:
			return j, allocation.Missing(a.Config, j.annotations)
		case len(j.allocations) == 0: // it has a claim, or is a step with no GPU in a pipeline that annotates them all
		case len(j.annotations.Containers) > 0:
			j.due = &j.allocations[0]
		}
		return j, nil
	})
}

// Reserve books the shares of a pod's first containers while its sandbox is made, and answers within patience.
// It fails only if the pod must wait. Any other failure, and a booking that is merely slow, is left to Prepare.
func (a *Allocator) Reserve(ctx context.Context, uid string, patience time.Duration) error {
	entries, _ := readCheckpoint(a.PluginDir, a.devices) // Prepare reports it
	count := len(slices.DeleteFunc(entries, func(e entry) bool { return e.podUID != uid || e.device == "" }))
	var waiting atomic.Pointer[error]
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := range count {
			err := a.prepare(context.WithoutCancel(ctx), func(err error) { waiting.Store(&err) }, func(entries []entry) (job, error) {
				j, err := a.jobFor(uid, entries)
				if err == nil && i < len(j.allocations) && !slices.ContainsFunc(j.allocations[:i], j.allocations[i].overlaps) {
					j.due = &j.allocations[i]
				}
				return j, err
			})
			if err != nil {
				return
			}
			waiting.Store(nil)
		}
	}()
	select {
	case <-done:
	case <-time.After(patience):
	}
	if err := waiting.Load(); err != nil {
		return *err
	}
	return nil
}
