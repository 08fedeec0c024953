package plugin

import (
	"context"
	"slices"
	"strconv"
	"time"

	core "k8s.io/api/core/v1"
)

// lower runs tell, by which kubelet learns that only so many units are left.
//
// From then on kubelet ends each new pod that does not fit, yet it may take 10 s
// to tell the scheduler. So the scheduler is told first, and the pods that it
// has already bound are let in. kubelet undoes that figure at its next report,
// so nothing is left to clean up.
func (p *Plugin) lower(ctx context.Context, to int, tell func()) {
	const most = 10 * time.Second
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), most)
	defer cancel()
	err := p.holdDown(ctx, to)
	tell()
	if err == nil {
		err = p.holdDown(ctx, to) // kubelet may have had a report under way
	}
	if err != nil {
		p.Log.WithError(err).Warn("the scheduler was not told first; kubelet may reject a pod that it binds now")
	}
}

// holdDown returns once the node's allocatable has stayed down for long enough
// that the scheduler has seen it, and no pod is on its way in.
func (p *Plugin) holdDown(ctx context.Context, to int) error {
	const settle, pause = 500 * time.Millisecond, 20 * time.Millisecond
	type object = map[string]any
	for since := time.Now(); time.Since(since) < settle || slices.ContainsFunc(p.Node.Pods(), p.arriving); time.Sleep(pause) {
		node, err := p.Node.Get(ctx)
		if err != nil {
			return err
		}
		if told := node.Status.Allocatable[core.ResourceName(p.Resource)]; told.Value() > int64(to) {
			if err := p.Node.Patch(ctx, object{"status": object{"allocatable": object{p.Resource: strconv.Itoa(to)}}}, "status"); err != nil {
				return err
			}
			since = time.Now()
		}
	}
	return nil
}

// arriving reports whether kubelet has yet to admit a pod that needs the resource.
func (p *Plugin) arriving(pod *core.Pod) bool {
	return pod.Status.Phase == core.PodPending && pod.Status.StartTime == nil && pod.DeletionTimestamp == nil &&
		slices.ContainsFunc(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), func(c core.Container) bool {
			_, needs := c.Resources.Limits[core.ResourceName(p.Resource)]
			return needs
		})
}
