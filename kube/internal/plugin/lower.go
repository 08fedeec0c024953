package plugin

import (
	"context"
	"slices"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/retry"
)

// lower must be called before kubelet learns that only so many units are left.
//
// From then on kubelet ends each new pod that does not fit, yet it may take 10 s
// to tell the scheduler. So the scheduler is told first, and the pods that it
// has already bound are let in. Each report of kubelet's overwrites that figure,
// so nothing is left to clean up.
func (p *Plugin) lower(ctx context.Context, to int) {
	const most = 25 * time.Second // a pod has 30 s to stop
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), most)
	defer cancel()
	if err := p.lowerAllocatable(ctx, to); err != nil {
		p.Log.WithError(err).Warn("could not lower the node's allocatable before telling kubelet, which may reject a pod that is scheduled here now")
	}
}

// lowerAllocatable returns once the node's allocatable has stayed down for long enough
// that the scheduler has seen it, and no pod is on its way in.
//
// A status report of kubelet's that is in flight would bring the old figure back.
// So it waits for one to land: kubelet starts the next a whole period later.
func (p *Plugin) lowerAllocatable(ctx context.Context, to int) (err error) {
	const settle, pause = 500 * time.Millisecond, 100 * time.Millisecond
	var reported time.Time
	first := true
	done := retry.Until(ctx, pause, func() bool {
		defer func() { first = false }()
		select {
		case <-p.session.lost:
			return true // no report will come, and the next kubelet must not wait for us
		default:
		}
		var told int
		if told, err = p.Node.Allocatable(ctx, p.Resource); err == nil && told > to {
			if err = p.Node.SetAllocatable(ctx, p.Resource, to); !first {
				reported = time.Now()
			}
		}
		return err != nil || !reported.IsZero() && time.Since(reported) > settle && !slices.ContainsFunc(p.Node.Pods(), p.arriving)
	})
	if !done {
		return ctx.Err()
	}
	return err
}

// arriving reports whether kubelet has yet to admit a pod that needs the resource.
func (p *Plugin) arriving(pod *core.Pod) bool {
	return pod.Status.Phase == core.PodPending && pod.Status.StartTime == nil && pod.DeletionTimestamp == nil &&
		slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c core.Container) bool {
			_, needs := c.Resources.Limits[core.ResourceName(p.Resource)]
			return needs
		})
}
