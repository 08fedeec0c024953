package shim

import (
	"context"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/schedulers"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// externalLimit gives the limits that another scheduler set for the GPUs that a
// container was given, if the config says to enforce them.
func (c *container) externalLimit(ask client.Ask, unreadable bool) (share.Request, error) {
	given := schedulers.Container{Annotations: c.spec.Annotations, Env: c.spec.Process.Env, Cards: len(ask.Minors)}
	if devices.Explicit(ask.Visible) {
		given.Cards = len(ask.Visible)
	} else if unreadable {
		given.Cards = max(given.Cards, 1) // it was given some
	}
	if c.pod != nil {
		given.Name = c.pod.container
	}
	if !schedulers.Given(given) {
		return share.Request{}, nil
	}
	settings, err := config.Load(c.node.Config)
	if err != nil {
		return share.Request{}, err
	}
	request, err := schedulers.Read(settings.Schedulers, given)
	if !request.IsZero() && request.GPUs == 0 {
		request.GPUs = given.Cards
	}
	return request, err
}

// grantExternal books another scheduler's limit. Such schedulers divide a card's total
// memory, of which the driver keeps some, so the tenant that fills the card gets that much less.
func (c *container) grantExternal(ctx context.Context, ask client.Ask) (*client.Grant, error) {
	grant, refusal := c.grant(ctx, ask)
	wanted := ask.Request.Memory.Bytes
	if client.CodeOf(refusal) == "" || wanted == 0 {
		return grant, refusal
	}
	status, err := c.daemon.Status(ctx)
	if err != nil {
		return nil, refusal
	}
	left := wanted
	for _, card := range status.GPUs {
		if devices.Allow(ask.Visible, card.Index, card.UUID) && wanted-card.Free <= card.Total-card.Usable {
			left = min(left, card.Free)
		}
	}
	if left == wanted || left < share.MiB {
		return nil, refusal
	}
	logrus.Debugf("asking for %v in place of %v: the driver keeps the rest of the card", left, wanted)
	ask.Request.Memory.Bytes = left
	return c.grant(ctx, ask)
}
