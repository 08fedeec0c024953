package shim

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// container is one that is about to be created.
type container struct {
	spec     *specs.Spec
	id       string
	pod      *pod // nil outside Kubernetes
	detached bool
	daemon   *client.Client
}

// book gives the container's share, or nil if it is to run as it would without us.
func (c *container) book(ctx context.Context) (*client.Grant, error) {
	if c.pod != nil {
		return c.bookInPod(ctx)
	}
	return c.bookAlone(ctx)
}

// bookAlone books a share that is the container's own.
func (c *container) bookAlone(ctx context.Context) (*client.Grant, error) {
	request, err := share.Parse(c.spec.Annotations, c.spec.Process.Env)
	if err != nil {
		return nil, err
	}
	ask := client.Ask{Request: request, Minors: givenMinors(c.spec), Detached: c.detached}
	visible := visibleDevices(c.spec)
	if request.IsZero() && visible == "" && len(ask.Minors) == 0 {
		return nil, nil
	}
	var unreadable error
	if visible != "" {
		ask.Visible, unreadable = share.ParseDevices(visible)
	}
	ask.Owner = share.Owner{Kind: share.KindContainer, ID: c.id, Name: containerName(c.spec, c.id)}

	handed, err := c.handedOver(ask)
	if err != nil {
		return nil, err
	}
	// NVIDIA also takes names that we don't, such as a partition's. They mean
	// that the container is not ours, unless it has a limit to be held to.
	if unreadable != nil && request.IsZero() && handed.IsZero() {
		return nil, nil
	}
	if unreadable != nil {
		return nil, fmt.Errorf("--gpus or %s: %w", visibleVariable, unreadable)
	}
	if !handed.IsZero() {
		ask.Request = handed.Or(request)
		return c.grantHandedOver(ctx, ask)
	}
	if request.IsZero() {
		return c.grantDefaults(ctx, ask)
	}
	return c.grant(ctx, ask)
}

// grantDefaults serves a container that asks for a GPU only in NVIDIA's way. On
// a node that has no defaults it is not ours, whether or not the daemon is up.
func (c *container) grantDefaults(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	grant, err := c.daemon.Grant(ctx, ask)
	switch {
	case err == nil:
		return &grant, nil
	case client.CodeOf(err) == client.CodeNoRequest:
		return nil, nil
	case errors.Is(err, client.ErrDown):
		if settings, err := config.Load(layout.Config()); err == nil && settings.Defaults.IsZero() {
			return nil, nil
		}
		return c.grant(ctx, ask)
	default:
		return nil, err
	}
}

// grant waits out a restart of the daemon for a pod's container, since kubelet
// counts a failure here as the container's own. A sandbox it tries again itself.
func (c *container) grant(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	const patience, pause = 45 * time.Second, 100 * time.Millisecond
	for start := time.Now(); ; time.Sleep(pause) {
		grant, err := c.daemon.Grant(ctx, ask)
		if err == nil {
			return &grant, nil
		}
		if c.pod == nil || c.pod.isSandbox || client.CodeOf(err) != "" || ctx.Err() != nil || time.Since(start) > patience {
			return nil, err
		}
	}
}
