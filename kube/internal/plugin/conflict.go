package plugin

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"gpu-shared.io/gpu-shared/kube/internal/cluster"
)

const (
	nvidiaResource = "nvidia.com/gpu"
	// operatorLabel has the GPU Operator run NVIDIA's device plugin on a node.
	operatorLabel = "nvidia.com/gpu.deploy.device-plugin"
)

// otherResources gives the resources that kubelet now has from other plugins.
func (p *Plugin) otherResources(ctx context.Context) (names []string, err error) {
	err = call(ctx, filepath.Join(p.KubeletDir, "pod-resources", kubeletSocket), func(ctx context.Context, conn *grpc.ClientConn) error {
		const most = 256 << 20 // some plugins offer a device for each MiB
		all, err := podresources.NewPodResourcesListerClient(conn).GetAllocatableResources(
			ctx, new(podresources.AllocatableResourcesRequest), grpc.MaxCallRecvMsgSize(most),
		)
		for _, devices := range all.GetDevices() {
			name, ids := devices.GetResourceName(), devices.GetDeviceIds()
			if len(ids) > 0 && !strings.HasPrefix(ids[0], unitPrefix) && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
		return err
	})
	return names, err
}

// operatorClaims reports whether NVIDIA's plugin is on its way to take the resource.
func (p *Plugin) operatorClaims(ctx context.Context) bool {
	if p.Resource != nvidiaResource {
		return false
	}
	node, err := p.Node.Get(ctx)
	return err == nil && node.Labels[operatorLabel] == "true"
}

func (p *Plugin) howToStop() string {
	return fmt.Sprintf("Turn that plugin off on this node. Under the GPU Operator: `kubectl label node %s %s=false --overwrite`. "+
		"On GKE: the node pool's label gke-no-default-nvidia-gpu-device-plugin=true. Otherwise take the node out of its DaemonSet.",
		p.Node.Name, operatorLabel)
}

func (p *Plugin) nameTaken() cluster.Warning {
	return cluster.Warning{Reason: "GPUResourceTaken", Message: fmt.Sprintf(
		"another device plugin owns %s, so gpu-shared does not offer it. %s", p.Resource, p.howToStop(),
	)}
}

func (p *Plugin) offeredTwice() cluster.Warning {
	return cluster.Warning{Reason: "GPUOfferedTwice", Message: fmt.Sprintf(
		"another device plugin offers %s beside gpu-shared's %s, and its pods have no cap. Ignore this if the two offer different cards. %s",
		nvidiaResource, p.Resource, p.howToStop(),
	)}
}
