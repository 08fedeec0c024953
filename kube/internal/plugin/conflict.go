package plugin

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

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

// warnOfOther records a conflict with another device plugin on the node, and how to end it.
func (p *Plugin) warnOfOther(ctx context.Context, reason, conflict string) {
	fix := fmt.Sprintf("Turn that plugin off on this node. Under the GPU Operator: `kubectl label node %s %s=false --overwrite`. "+
		"On GKE: the node pool's label gke-no-default-nvidia-gpu-device-plugin=true. Otherwise take the node out of its DaemonSet.",
		p.Node.Name, operatorLabel)
	w := cluster.Warning{Reason: reason, Message: conflict + " " + fix, Time: time.Now()}
	if w.Time.Sub(p.warned) > warnEvery && p.Node.WarnNode(ctx, w) == nil {
		p.warned = w.Time
	}
}
