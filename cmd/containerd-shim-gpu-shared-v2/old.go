package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"

	bootstrap "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/ttrpc"
	"github.com/google/renameio/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

// containerd's shim package serves only daemons from 2.3 on. This file speaks
// to those from 1.6 to 2.2.

// startForOldDaemon answers `start` if an old daemon sent it. Otherwise it
// leaves os.Stdin as it found it, for shim.RunShim.
func startForOldDaemon(ctx context.Context, manager shim.Shim) (started bool, err error) {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	params := &bootstrap.BootstrapParams{ContainerdTtrpcAddress: os.Getenv("TTRPC_ADDRESS")}
	flags.StringVar(&params.Namespace, "namespace", "", "")
	flags.StringVar(&params.InstanceID, "id", "", "")
	flags.StringVar(&params.ContainerdGrpcAddress, "address", "", "")
	flags.StringVar(&params.ContainerdBinary, "publish-binary", "", "")
	debug := flags.Bool("debug", false, "")
	if known := flags.Parse(os.Args[1:]) == nil; !known || flags.Arg(0) != "start" {
		return false, nil
	}

	const maxInput = 10 << 20 // as in shim.RunShim
	input, err := io.ReadAll(io.LimitReader(os.Stdin, maxInput))
	if err != nil {
		return false, err
	}
	var sent bootstrap.BootstrapParams
	if proto.Unmarshal(input, &sent) == nil && sent.GetInstanceID() == params.GetInstanceID() && sent.GetNamespace() == params.GetNamespace() {
		return false, unread(input)
	}

	// An old daemon sends the runtime's options, or nothing.
	if len(input) > 0 {
		options := new(anypb.Any)
		if err := proto.Unmarshal(input, options); err != nil {
			return false, fmt.Errorf("reading the runtime's options: %w", err)
		}
		if err := params.AddExtension(options); err != nil {
			return false, err
		}
	}
	params.LogLevel = bootstrap.LogLevel_LOG_LEVEL_INFO
	if *debug {
		params.LogLevel = bootstrap.LogLevel_LOG_LEVEL_DEBUG
	}
	result, err := manager.Start(namespaces.WithNamespace(ctx, params.GetNamespace()), params)
	if err != nil {
		return false, err
	}
	// The daemon finds the shim again by this file, in the bundle, when it restarts.
	if err := renameio.WriteFile("address", []byte(result.GetAddress()), 0o644); err != nil {
		return false, err
	}
	_, err = fmt.Fprint(os.Stdout, result.GetAddress())
	return true, err
}

func unread(input []byte) error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	os.Stdin = r
	go func() {
		_, _ = w.Write(input) // the reader finds it short
		_ = w.Close()
	}()
	return nil
}

// registerForOldDaemon serves the task API under its old name. The messages are the same on the wire.
func registerForOldDaemon(server *ttrpc.Server, s taskapi.TTRPCTaskService) {
	server.RegisterService("containerd.task.v2.Task", &ttrpc.ServiceDesc{Methods: map[string]ttrpc.Method{
		"State":      method(s.State),
		"Create":     method(s.Create),
		"Start":      method(s.Start),
		"Delete":     method(s.Delete),
		"Pids":       method(s.Pids),
		"Pause":      method(s.Pause),
		"Resume":     method(s.Resume),
		"Checkpoint": method(s.Checkpoint),
		"Kill":       method(s.Kill),
		"Exec":       method(s.Exec),
		"ResizePty":  method(s.ResizePty),
		"CloseIO":    method(s.CloseIO),
		"Update":     method(s.Update),
		"Wait":       method(s.Wait),
		"Stats":      method(s.Stats),
		"Connect":    method(s.Connect),
		"Shutdown":   method(s.Shutdown),
	}})
}

func method[Request, Response any](handle func(context.Context, *Request) (Response, error)) ttrpc.Method {
	return func(ctx context.Context, unmarshal func(any) error) (any, error) {
		request := new(Request)
		if err := unmarshal(request); err != nil {
			return nil, err
		}
		return handle(ctx, request)
	}
}
