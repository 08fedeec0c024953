package kube_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestUnhealthyCardLeavesTheOfferAndComesBack(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4,rtx2080ti", offerMemory, memoryGiB, 25)
	s.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Lost })
	s.awaitAllocatable(memoryGiB, 10)
	s.awaitEvent(s.Name, "GPUUnhealthy", "GPU 0")
	s.create(newPod("small", container("main", reportGPUs).limit(memoryGiB, 10)), newPod("large", container("main", reportGPUs).limit(memoryGiB, 15)))
	s.expect("small", "main=10240")
	s.expectPending("large")
	s.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Healthy })
	s.expect("large", "main=15360")
}

func TestEightCardsOf192GiBFitKubeletsMessage(t *testing.T) {
	t.Parallel()
	const card = "h100+mib=197168" // of which the driver keeps 560
	s := withPlugin(t, strings.Repeat(card+",", 7)+card, offerMemory, memoryGiB, 8*192)
	s.create(underClass(newPod("all", container("main", idle).limit(memoryGiB, 8*192)), lab.Request{"gpus": "8"}))
	s.awaitRunning("all")
	for _, card := range s.AwaitShares(1).GPUs {
		if card.Booked != 192*lab.GiB {
			t.Errorf("GPU %d has %v booked, want all of it", card.Index, card.Booked)
		}
	}
}

// otherPlugin offers whole cards as nvidia.com/gpu.
type otherPlugin struct {
	api.UnimplementedDevicePluginServer
	dropped chan struct{}
	gives   *api.ContainerAllocateResponse
}

func (o otherPlugin) Allocate(_ context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	return &api.AllocateResponse{ContainerResponses: slices.Repeat([]*api.ContainerAllocateResponse{o.gives}, len(request.GetContainerRequests()))}, nil
}

func (otherPlugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return new(api.DevicePluginOptions), nil
}

func (o otherPlugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	defer close(o.dropped)
	err := stream.Send(&api.ListAndWatchResponse{Devices: []*api.Device{{ID: "GPU-a", Health: api.Healthy}, {ID: "GPU-b", Health: api.Healthy}}})
	<-stream.Context().Done()
	return err
}

// startOtherPlugin returns a function that stops it, and checks that kubelet had kept it.
func (s *site) startOtherPlugin(socket string, gives *api.ContainerAllocateResponse) (stop func()) {
	t, dir := s.t, s.KubeletDir+"/device-plugins/"
	t.Helper()
	listener, err := net.Listen("unix", dir+socket)
	lab.Check(t, err)
	server, other := grpc.NewServer(), otherPlugin{dropped: make(chan struct{}), gives: gives}
	api.RegisterDevicePluginServer(server, other)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("unix:"+dir+"kubelet.sock", grpc.WithTransportCredentials(insecure.NewCredentials()))
	lab.Check(t, err)
	defer conn.Close()
	_, err = api.NewRegistrationClient(conn).Register(t.Context(), &api.RegisterRequest{Version: api.Version, Endpoint: socket, ResourceName: nvidiaGPU})
	lab.Check(t, err)
	s.awaitAllocatable(nvidiaGPU, 2)
	return func() {
		t.Helper()
		select {
		case <-other.dropped:
			t.Errorf("kubelet dropped the other plugin")
		default:
			s.awaitAllocatable(nvidiaGPU, 2)
		}
		server.Stop()
	}
}

func TestPluginYieldsAResourceThatAnotherOwns(t *testing.T) {
	t.Parallel()
	s := join(t, newNode(t, "t4"), offerQuarters, lab.KubeOptions{})
	stop := s.startOtherPlugin("first.sock", nil)
	s.startPlugin()
	s.awaitEvent(s.Name, "GPUResourceTaken", fmt.Sprintf("kubectl label node %s nvidia.com/gpu.deploy.device-plugin=false", s.Name))
	stop()
	s.awaitAllocatable(nvidiaGPU, 4)

	// It also gives way to one that comes later.
	s.stopPlugin()
	s.startPlugin()
	s.awaitAllocatable(nvidiaGPU, 4)
	stop = s.startOtherPlugin("second.sock", nil)
	lab.Await(t, "the plugin to notice", func() bool { return strings.Contains(s.plugin.Stderr(), "GPUResourceTaken") })
	stop()
	s.awaitAllocatable(nvidiaGPU, 4)
	s.create(newPod("pod", container("main", reportGPUs).limit(nvidiaGPU, 4)))
	s.expect("pod", fmt.Sprint("main=", int64(s.Status().GPUs[0].Usable)/lab.MiB))
}
