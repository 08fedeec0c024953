package main

import (
	"context"
	"errors"
	"fmt"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task"
	containerdshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"github.com/containerd/ttrpc"

	"gpu-shared.io/gpu-shared/shim"
)

// service is the runc shim's task service, but for Create.
type service struct {
	taskapi.TTRPCTaskService
}

func registerTaskService() {
	registry.Register(&plugin.Registration{
		Type:     plugins.TTRPCPlugin,
		ID:       "task",
		Requires: []plugin.Type{plugins.EventPlugin, plugins.InternalPlugin},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			publisher, errPublisher := dependency[containerdshim.Publisher](ic, plugins.EventPlugin, "publisher")
			stopper, errStopper := dependency[shutdown.Service](ic, plugins.InternalPlugin, "shutdown")
			if err := errors.Join(errPublisher, errStopper); err != nil {
				return nil, err
			}
			runc, err := task.NewTaskService(ic.Context, publisher, stopper)
			return service{runc}, err
		},
	})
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

// RegisterTTRPC implements containerd's shim.TTRPCService.
func (s service) RegisterTTRPC(server *ttrpc.Server) error {
	taskapi.RegisterTTRPCTaskService(server, s)
	registerForOldDaemon(server, s)
	return nil
}
