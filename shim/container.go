package shim

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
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
	return c.bookOwn(ctx)
}

// unchanged logs why the container gets no share, and gives book's result for that.
func (c *container) unchanged(why string) (*client.Grant, error) {
	logrus.Debugf("container %.12q is left unchanged: %s", c.id, why)
	return nil, nil
}

// bookOwn books a share that belongs to this container alone.
func (c *container) bookOwn(ctx context.Context) (*client.Grant, error) {
	request, err := share.Parse(c.spec.Annotations, c.spec.Process.Env)
	if err != nil {
		return nil, err
	}
	ask := client.Ask{Request: request, Minors: givenMinors(c.spec), Detached: c.detached}
	visible := visibleDevices(c.spec)
	if request.IsZero() && visible == "" && len(ask.Minors) == 0 {
		return c.unchanged("it has no request and asks for no GPU")
	}
	var unreadable error
	if visible != "" {
		ask.Visible, unreadable = share.ParseDevices(visible)
	}
	ask.Owner = share.Owner{Kind: share.KindContainer, ID: c.id, Name: containerName(c.spec, c.id)}

	external, err := c.externalLimit(ask)
	if err != nil {
		return nil, err
	}
	// NVIDIA also takes names that we don't, such as a partition's. They mean
	// that the container is not ours, unless it has a limit to be held to.
	if unreadable != nil && request.IsZero() && external.IsZero() {
		return c.unchanged("it has no request, and names devices that are NVIDIA's to give")
	}
	if unreadable != nil {
		return nil, fmt.Errorf("--gpus or %s: %w", visibleVariable, unreadable)
	}
	if !external.IsZero() {
		logrus.Debug("another scheduler's limit comes before the container's own request")
		ask.Request = external.Or(request)
		return c.grantExternal(ctx, ask)
	}
	logrus.Debugf("its engine names the cards %q, and has given it the device minors %v", ask.Visible, ask.Minors)
	if request.IsZero() {
		return c.grantDefaults(ctx, ask)
	}
	return c.grant(ctx, ask)
}

// grantDefaults serves a container that asks for a GPU only with --gpus or the like.
// On a node that has no defaults it gets no share, whether or not the daemon is up.
func (c *container) grantDefaults(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	grant, err := c.daemon.Grant(ctx, ask)
	switch {
	case err == nil:
		return &grant, nil
	case client.CodeOf(err) == client.CodeNoRequest:
		return c.unchanged("it has no request, and the node has no [defaults]")
	case errors.Is(err, client.ErrDown):
		if settings, err := config.Load(layout.Config()); err == nil && settings.Defaults.IsZero() {
			return c.unchanged("it has no request, and the config has no [defaults]")
		}
		return c.grant(ctx, ask)
	default:
		return nil, err
	}
}

// grant waits for a restarting daemon if the container is in a pod, because kubelet
// would count the failure as a crash. kubelet retries a failed sandbox by itself.
func (c *container) grant(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	var grant client.Grant
	var err error
	retry.For(ctx, 45*time.Second, 100*time.Millisecond, func() bool {
		grant, err = c.daemon.Grant(ctx, ask)
		return err == nil || c.pod == nil || c.pod.isSandbox || client.CodeOf(err) != ""
	})
	if err != nil {
		return nil, err
	}
	return &grant, nil
}
