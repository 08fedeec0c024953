package shim

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/schedulers"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// handedOver gives the limits that another scheduler set for the GPUs that a
// container was given, if the config says to enforce them.
func (c *container) handedOver(ask client.Ask) (share.Request, error) {
	given := schedulers.Container{Annotations: c.spec.Annotations, Env: c.spec.Process.Env, Cards: len(ask.Minors)}
	if namesCards(ask.Visible) {
		given.Cards = len(ask.Visible)
	}
	if c.pod != nil {
		given.Name = c.pod.container
	}
	if !schedulers.Given(given) {
		return share.Request{}, nil
	}
	settings, err := config.Load(layout.Config())
	if err != nil {
		return share.Request{}, err
	}
	request, err := schedulers.Read(settings.Schedulers, given)
	if !request.IsZero() && request.GPUs == 0 {
		request.GPUs = given.Cards
	}
	return request, err
}

// grantHandedOver allows for schedulers that share out a card's total, of which
// the driver keeps some: the tenant that fills the card gets that much less.
func (c *container) grantHandedOver(ctx context.Context, ask client.Ask) (*client.Grant, error) {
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
		if isAmong(card, ask.Visible) && wanted-card.Free <= card.Total-card.Usable {
			left = min(left, card.Free)
		}
	}
	if left == wanted || left < share.MiB {
		return nil, refusal
	}
	ask.Request.Memory.Bytes = left
	return c.grant(ctx, ask)
}

func namesCards(devices []string) bool {
	return len(devices) > 0 && devices[0] != "all"
}

// isAmong takes a list as in share.ParseDevices. An empty one allows every card.
func isAmong(card client.GPUStatus, devices []string) bool {
	return !namesCards(devices) || slices.ContainsFunc(devices, func(name string) bool {
		return name == strconv.Itoa(card.Index) || strings.HasPrefix(card.UUID, name)
	})
}
