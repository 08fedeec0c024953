package nri

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/nri/pkg/api"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/shim"
)

// Synchronize implements stub.SynchronizeInterface. A runtime that does not require us may have started containers while we were away.
func (p *Plugin) Synchronize(ctx context.Context, pods []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	for _, c := range containers {
		i := slices.IndexFunc(pods, func(pod *api.PodSandbox) bool { return pod.GetId() == c.GetPodSandboxId() })
		if i < 0 || c.GetState() == api.ContainerState_CONTAINER_STOPPED {
			continue
		}
		if m := memberOf(pods[i], c); !shim.HasShare(m.Spec) {
			go p.adopt(context.WithoutCancel(ctx), m, client.Binding{PID: int(c.GetPid()), Container: c.GetId()})
		}
	}
	return nil, nil
}

// adopt leaves it to the daemon to tell whether a container has a share, since a runtime's spec lacks what the shim has added.
func (p *Plugin) adopt(ctx context.Context, m shim.Member, binding client.Binding) {
	ask, needed := p.Node.AskOf(m)
	if !needed {
		return
	}
	daemon := client.New(p.Node.StateDir)
	var adopted client.Adopted
	var status client.Status
	var err error
	retry.Until(ctx, time.Second/2, func() bool {
		if adopted, err = daemon.Adopt(ctx, client.Adoption{Ask: ask, Binding: binding}); err == nil {
			status, _ = daemon.Status(ctx) // it only spares a warning
		}
		return shim.Answered(err)
	})
	var outcome string
	switch {
	case err != nil:
		outcome = fmt.Sprintf("it has no share, and any GPU that it has is not capped (%v). Create the pod again", err)
	case adopted.Share != "":
		outcome = "it sees all of its GPUs' memory, and is killed if it passes its cap. Create the pod again for it to see the cap"
	case adopted.Killed != "":
		outcome = "it had no cap. It has been killed, as it could not be given one: " + adopted.Killed
	case adopted.NoGPU && !slices.ContainsFunc(status.Shares, func(s client.ShareStatus) bool { return s.Pod.Namespace == m.Namespace && s.Pod.Name == m.Pod }):
		outcome = "it has no GPU. Create the pod again"
	default:
		return
	}
	retry.Until(ctx, time.Second/2, p.Cluster.Synced)
	if pod := p.Cluster.LivePod(m.UID); pod != nil {
		_ = p.Cluster.WarnPod(ctx, pod, cluster.Warning{Reason: "GPUShareMissing", Message: fmt.Sprintf( // it is logged
			"container %s started while gpu-shared's NRI plugin was away, so %s", m.Container, outcome,
		)})
	}
}
