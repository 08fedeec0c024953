package plugin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/allocator"
)

const (
	kubeletSocket = "kubelet.sock"
	callTimeout   = 5 * time.Second
)

// session is one registration with one kubelet.
type session struct {
	api.UnimplementedDevicePluginServer

	resource  string
	allocator *allocator.Allocator
	server    *grpc.Server
	socket    string
	// lost is closed when kubelet stops listening.
	lost     chan struct{}
	markLost func()

	list   atomic.Pointer[api.ListAndWatchResponse]
	resend chan struct{}
}

// register listens on a new socket each time, because kubelet may still know the last one.
func register(ctx context.Context, p *Plugin, devices []*api.Device) (*session, error) {
	s := &session{
		resource: p.Resource, allocator: p.Allocator, server: grpc.NewServer(),
		socket: filepath.Join(p.PluginDir, p.socketPrefix()+rand.Text()[:4]+".sock"),
		lost:   make(chan struct{}), resend: make(chan struct{}, 1),
	}
	s.list.Store(&api.ListAndWatchResponse{Devices: devices})
	s.markLost = sync.OnceFunc(func() { close(s.lost) })
	api.RegisterDevicePluginServer(s.server, s)
	err := call(ctx, filepath.Join(p.PluginDir, kubeletSocket), func(ctx context.Context, conn *grpc.ClientConn) error {
		// A kubelet that starts removes every socket before it listens, so ours comes after.
		for state := conn.GetState(); state != connectivity.Ready; state = conn.GetState() {
			if conn.Connect(); !conn.WaitForStateChange(ctx, state) {
				return ctx.Err()
			}
		}
		listener, err := net.Listen("unix", s.socket)
		if err != nil {
			return err
		}
		go func() { _ = s.server.Serve(listener) }() // kubelet's stream ends with it
		_, err = api.NewRegistrationClient(conn).Register(ctx, &api.RegisterRequest{
			Version: api.Version, Endpoint: filepath.Base(s.socket), ResourceName: p.Resource, Options: options(),
		})
		return err
	})
	if err != nil {
		s.server.Stop()
		return nil, fmt.Errorf("registering with kubelet: %w", err)
	}
	return s, nil
}

// current reports whether no kubelet has started since the registration.
func (s *session) current() bool {
	if s == nil {
		return false
	}
	_, err := os.Stat(s.socket)
	return err == nil
}

func call(ctx context.Context, socket string, do func(context.Context, *grpc.ClientConn) error) error {
	conn, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: time.Millisecond, Multiplier: 2, MaxDelay: 10 * time.Millisecond}, MinConnectTimeout: callTimeout,
		}))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return do(ctx, conn)
}

func options() *api.DevicePluginOptions {
	return &api.DevicePluginOptions{PreStartRequired: true}
}

// offer sends kubelet a new list, or with nil the last one again.
func (s *session) offer(devices []*api.Device) {
	if devices != nil {
		s.list.Store(&api.ListAndWatchResponse{Devices: devices})
	}
	retry.Wake(s.resend)
}

func (s *session) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return options(), nil
}

func (s *session) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	defer s.markLost()
	for {
		if err := stream.Send(s.list.Load()); err != nil {
			return err
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-s.resend:
		}
	}
}

// Allocate fails only for a pod that could never start here, as kubelet then ends it.
func (s *session) Allocate(ctx context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	response := new(api.AllocateResponse)
	for _, container := range request.GetContainerRequests() {
		if err := s.allocator.CheckSize(ctx, s.resource, len(container.GetDevicesIds())); err != nil {
			return nil, err
		}
		response.ContainerResponses = append(response.ContainerResponses, &api.ContainerAllocateResponse{
			CdiDevices: []*api.CDIDevice{{Name: s.allocator.NewDeviceName()}},
		})
	}
	return response, nil
}

func (s *session) PreStartContainer(ctx context.Context, request *api.PreStartContainerRequest) (*api.PreStartContainerResponse, error) {
	err := s.allocator.Prepare(ctx, s.resource, request.GetDevicesIds())
	if errors.Is(err, allocator.ErrUnknown) {
		// kubelet may have overwritten its checkpoint with an older one. Sending the list makes it write again.
		s.offer(nil)
	}
	if err != nil {
		return nil, fmt.Errorf("gpu-shared: %w", err)
	}
	return new(api.PreStartContainerResponse), nil
}
