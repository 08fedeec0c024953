package plugin

import (
	"context"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
)

// lower runs tell, by which kubelet learns that only so many units are left.
//
// From then on kubelet ends each new pod that does not fit, yet it may take 10 s
// to tell the scheduler. So the scheduler is told first, and the pods that it
// has already bound are let in. Each report of kubelet's overwrites that figure,
// so nothing is left to clean up.
func (p *Plugin) lower(ctx context.Context, to int, tell func()) {
	const most = 25 * time.Second // a pod has 30 s to stop
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), most)
	defer cancel()
	if err := p.holdDown(ctx, to); err != nil {
		p.Log.WithError(err).Warn("the scheduler was not told first; kubelet may reject a pod that it binds now")
	}
	tell()
}

// holdDown returns once the node's allocatable has stayed down for long enough
// that the scheduler has seen it, and no pod is on its way in.
//
// A report that is under way then would bring the old figure back. So holdDown
// waits for one to land: kubelet starts the next a whole period later.
func (p *Plugin) holdDown(ctx context.Context, to int) error {
	const settle, pause = 500 * time.Millisecond, 100 * time.Millisecond
	var reported time.Time
	for first := true; ; first = false {
		told, err := p.Node.Allocatable(ctx, p.Resource)
		switch {
		case err != nil:
			return err
		case told > to:
			if err := p.Node.SetAllocatable(ctx, p.Resource, to); err != nil {
				return err
			}
			if !first {
				reported = time.Now()
			}
		case !reported.IsZero() && time.Since(reported) > settle && !slices.ContainsFunc(p.Node.Pods(), p.arriving):
			return nil
		}
		select {
		case <-p.session.lost:
			return nil // no report will come, and the next kubelet must not wait for us
		case <-time.After(pause):
		}
	}
}

// arriving reports whether kubelet has yet to admit a pod that needs the resource.
func (p *Plugin) arriving(pod *core.Pod) bool {
	return pod.Status.Phase == core.PodPending && pod.Status.StartTime == nil && pod.DeletionTimestamp == nil &&
		slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c core.Container) bool {
			_, needs := c.Resources.Limits[core.ResourceName(p.Resource)]
			return needs
		})
}
