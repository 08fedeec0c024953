package shim

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"
	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// bookInPod refuses as much as it can when the sandbox is created: kubelet then
// shows the reason and tries again, whereas a refused container ends its pod.
func (c *container) bookInPod(ctx context.Context) (*client.Grant, error) {
	if HasShare(c.spec) {
		return c.unchanged("kubelet has given it a share already")
	}
	podRequest, err := share.Parse(c.spec.Annotations, nil)
	if err != nil {
		return nil, err
	}
	if c.pod.isSandbox && podRequest.IsZero() {
		return c.unchanged("it is the sandbox of a pod that has no request")
	}
	own, err := share.Parse(nil, c.spec.Process.Env)
	if err != nil {
		return nil, err
	}
	if podRequest.IsZero() && own.IsZero() && visibleDevices(c.spec) == "" && len(GivenMinors(c.spec)) == 0 {
		return c.unchanged("neither it nor its pod has a request, and it asks for no GPU")
	}
	settings, err := config.Load(c.node.Config)
	switch {
	case err != nil:
		return nil, err
	case settings.KubeletAllocates():
		return c.joinAllocation(ctx, settings, podRequest, own)
	case c.pod.isSandbox && !c.wantsShare(podRequest):
		return c.unchanged("its annotations only apply to containers that ask for a GPU themselves")
	case !c.wantsShare(podRequest):
		return c.bookOwn(ctx)
	case c.pod.isSandbox:
		return c.bookPodShare(ctx, podRequest)
	case len(podRequest.Containers) == 0 || slices.Contains(podRequest.Containers, c.pod.container):
		return c.joinPodShare(ctx)
	default:
		logrus.Debug("the pod's annotation `containers` leaves this container out, so it loses any GPU that it came with")
		return new(client.Grant), nil
	}
}

// wantsShare is false of a request in a pod that only says how a GPU is to be used, as a pipeline
// puts on all its steps, unless the node's defaults make a share of it.
func (c *container) wantsShare(r share.Request) bool {
	return allocation.AsksForGPU(r) || !r.IsZero() && HasDefaults(c.node.Config)
}

// joinAllocation serves a container to which kubelet gave no GPU, on a node where only kubelet
// gives them. The container may use its pod's allocation, but never books a new share.
func (c *container) joinAllocation(ctx context.Context, settings config.Config, podRequest, own share.Request) (*client.Grant, error) {
	switch {
	case c.pod.isSandbox:
		return nil, allocation.Admit(ctx, c.node.StateDir, c.pod.uid)
	case slices.Contains(podRequest.Containers, c.pod.container):
		return c.grant(ctx, client.Ask{Owner: allocation.Joint(c.pod.uid), Existing: true})
	case podRequest.IsZero() && allocation.AsksForGPU(own):
		return nil, allocation.Missing(settings, own)
	default:
		return c.unchanged("only kubelet gives GPUs on this node, and it gave this container none")
	}
}

// bookPodShare books the request in a pod's annotations for the life of its sandbox, which gets no GPU itself.
func (c *container) bookPodShare(ctx context.Context, podRequest share.Request) (*client.Grant, error) {
	podRequest.Containers = nil
	grant, err := c.grant(ctx, client.Ask{Owner: share.Owner{Kind: share.KindPod, ID: c.id, Name: c.pod.name}, Request: podRequest})
	if err != nil {
		return nil, err
	}
	grant.Edits = cdispec.ContainerEdits{Hooks: slices.DeleteFunc(grant.Edits.Hooks, func(hook *cdispec.Hook) bool {
		return filepath.Base(hook.Path) != layout.HookProgram || hook.HookName == "createContainer"
	})}
	return grant, nil
}

func (c *container) joinPodShare(ctx context.Context) (*client.Grant, error) {
	grant, err := c.grant(ctx, client.Ask{Owner: share.Owner{Kind: share.KindPod, ID: c.pod.sandboxID, Name: c.pod.name}, Existing: true})
	if client.CodeOf(err) == client.CodeNotFound {
		return nil, fmt.Errorf("%w, as its sandbox was made without these annotations or without gpu-shared; create the pod again", err)
	}
	visible, _ := share.ParseDevices(visibleDevices(c.spec)) // a list that we cannot read names none of our cards
	if err != nil || !devices.Explicit(visible) {
		return grant, err
	}
	// Another device plugin chose this container's cards, which were not known when the sandbox booked.
	status, err := c.daemon.Status(ctx)
	for _, card := range status.GPUs {
		if grant.Share.Index(card.UUID) >= 0 && !devices.Allow(visible, card.Index, card.UUID) {
			return nil, fmt.Errorf("the pod's annotations booked GPU %d, which its %s leaves out; "+
				"ask with the container's GPU_SHARED_ variables instead", card.Index, visibleVariable)
		}
	}
	return grant, err
}
