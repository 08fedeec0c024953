package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task"
	containerdshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/internal/runlog"
	"gpu-shared.io/gpu-shared/shim"
)

// service is the runc shim's task service, with a Create that first edits the bundle.
type service struct {
	taskapi.TTRPCTaskService
	claimed context.CancelFunc
}

func registerTaskService() {
	// Before it loads any plugin, the shim waits for a reader of the bundle's log pipe. If containerd
	// has given up on us, no reader comes, so we hold the pipe open until endIfForgotten can run.
	standIn, _ := os.OpenFile("log", os.O_RDONLY|unix.O_NONBLOCK, 0) // the shim reports a missing log itself
	registry.Register(&plugin.Registration{
		Type:     plugins.TTRPCPlugin,
		ID:       "task",
		Requires: []plugin.Type{plugins.EventPlugin, plugins.InternalPlugin},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			_ = standIn.Close()
			runlog.SetLevel("") // only now is there a log: containerd reads the output of `start` as our address
			publisher, errPublisher := dependency[containerdshim.Publisher](ic, plugins.EventPlugin, "publisher")
			stopper, errStopper := dependency[shutdown.Service](ic, plugins.InternalPlugin, "shutdown")
			if err := errors.Join(errPublisher, errStopper); err != nil {
				return nil, err
			}
			runc, err := task.NewTaskService(ic.Context, publisher, stopper)
			if err != nil {
				return nil, err
			}
			unclaimed, claimed := context.WithCancel(ic.Context)
			go endIfForgotten(unclaimed, runc)
			return service{runc, claimed}, nil
		},
	})
}

// endIfForgotten is for when containerd, or our `start`, dies before containerd has noted
// our address. It then cannot reach us, and only removes the bundle that we run in.
func endIfForgotten(unclaimed context.Context, runc taskapi.TTRPCTaskService) {
	for retry.Sleep(unclaimed, time.Second) {
		if _, err := unix.Getwd(); errors.Is(err, unix.ENOENT) {
			_, _ = runc.Shutdown(unclaimed, new(taskapi.ShutdownRequest)) // it never fails, and spares a shim that has a task
		}
	}
}

func dependency[T any](ic *plugin.InitContext, kind plugin.Type, id string) (T, error) {
	instance, err := ic.GetByID(kind, id)
	typed, ok := instance.(T)
	if err == nil && !ok {
		err = fmt.Errorf("containerd's plugin %s is a %T", id, instance)
	}
	return typed, err
}

func (s service) Create(ctx context.Context, request *taskapi.CreateTaskRequest) (*taskapi.CreateTaskResponse, error) {
	s.claimed()
	undo, err := shim.Edit(ctx, request.GetBundle(), request.GetID())
	if err != nil {
		return nil, fmt.Errorf("gpu-shared: %w", err)
	}
	response, err := s.TTRPCTaskService.Create(ctx, request)
	if err != nil {
		undo()
	}
	return response, err
}

var _ containerdshim.TTRPCService = service{}

func (s service) RegisterTTRPC(server *ttrpc.Server) error {
	taskapi.RegisterTTRPCTaskService(server, s)
	registerForOldDaemon(server, s)
	return nil
}
