package shim

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	cdispec "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// bookInPod refuses all that it can at the sandbox, where kubelet shows the
// reason and tries again. A refusal of a container ends its pod.
func (c *container) bookInPod(ctx context.Context) (*client.Grant, error) {
	if HasShare(c.spec) {
		return nil, nil
	}
	budget, err := share.Parse(c.spec.Annotations, nil)
	if err != nil || c.pod.isSandbox && budget.IsZero() {
		return nil, err
	}
	own, err := share.Parse(nil, c.spec.Process.Env)
	if err != nil {
		return nil, err
	}
	if budget.IsZero() && own.IsZero() && visibleDevices(c.spec) == "" && len(givenMinors(c.spec)) == 0 {
		return nil, nil
	}
	settings, err := config.Load(layout.Config())
	switch {
	case err != nil:
		return nil, err
	case settings.KubeletAllots():
		return c.drawOnAllotment(ctx, settings, budget, own)
	case budget.IsZero():
		return c.bookAlone(ctx)
	case c.pod.isSandbox:
		return c.bookBudget(ctx, budget)
	case len(budget.Containers) == 0 || slices.Contains(budget.Containers, c.pod.container):
		return c.drawOnBudget(ctx)
	default:
		return new(client.Grant), nil // which also takes away any GPU that it came with
	}
}

// drawOnAllotment serves a container to which kubelet gave nothing. It never books a share.
func (c *container) drawOnAllotment(ctx context.Context, settings config.Config, budget, own share.Request) (*client.Grant, error) {
	switch {
	case c.pod.isSandbox:
		return nil, allocation.Admit(ctx, layout.StateDir(), c.pod.uid)
	case slices.Contains(budget.Containers, c.pod.container):
		return c.grant(ctx, client.Ask{Owner: allocation.Joint(c.pod.uid), Existing: true})
	case budget.IsZero() && !own.IsZero():
		return nil, allocation.Missing(settings, own)
	default:
		return nil, nil
	}
}

// bookBudget books a pod's annotations for the life of its sandbox, which gets no GPU itself.
func (c *container) bookBudget(ctx context.Context, budget share.Request) (*client.Grant, error) {
	budget.Containers = nil
	grant, err := c.grant(ctx, client.Ask{Owner: share.Owner{Kind: share.KindPod, ID: c.id, Name: c.pod.name}, Request: budget})
	if err != nil {
		return nil, err
	}
	grant.Edits = cdispec.ContainerEdits{Hooks: slices.DeleteFunc(grant.Edits.Hooks, func(hook *cdispec.Hook) bool {
		return filepath.Base(hook.Path) != layout.HookProgram || hook.HookName == "createContainer"
	})}
	return grant, nil
}

func (c *container) drawOnBudget(ctx context.Context) (*client.Grant, error) {
	grant, err := c.grant(ctx, client.Ask{Owner: share.Owner{Kind: share.KindPod, ID: c.pod.sandboxID, Name: c.pod.name}, Existing: true})
	if client.CodeOf(err) == client.CodeNotFound {
		return nil, fmt.Errorf("%w, as its sandbox was made without these annotations or without gpu-shared; create the pod again", err)
	}
	visible, _ := share.ParseDevices(visibleDevices(c.spec)) // a list that we cannot read names none of our cards
	if err != nil || !namesCards(visible) {
		return grant, err
	}
	// Another plugin chose its cards, and the sandbox could not know.
	status, err := c.daemon.Status(ctx)
	for _, card := range status.GPUs {
		if grant.Share.Index(card.UUID) >= 0 && !isAmong(card, visible) {
			return nil, fmt.Errorf("the pod's annotations booked GPU %d, which its %s leaves out; "+
				"ask with the container's GPU_SHARED_ variables instead", card.Index, visibleVariable)
		}
	}
	return grant, err
}
