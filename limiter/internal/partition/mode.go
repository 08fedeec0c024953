package partition

import (
	"context"
	"fmt"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
)

// SetMode turns MIG on or off on an idle card. Where the card needs a reset for
// that, the mode is left pending: the reset is the operator's to do.
func (p *Partitions) SetMode(ctx context.Context, c *cards.Card, enabled bool) error {
	// The card may be idle but for a tenant that has just ended.
	var start, leaving bool
	var err error
	retry.For(ctx, leaveTime, 20*time.Millisecond, func() bool {
		cards.Cards{c}.Sample(ctx)
		p.Store.Locked(func(tenants *tenant.Set) { start, leaving, err = p.startSwitch(c, tenants, enabled) })
		return err == nil || !leaving
	})
	if !start {
		return err
	}
	if _, err = gpu.Await(ctx, changeTimeout, func() (struct{}, error) { return struct{}{}, p.switchMode(c, enabled) }); err != nil {
		return admit.Refuse(client.CodeInternal, "the driver refused to change the MIG mode of %v: %v; stop whatever holds the card, "+
			"such as nvidia-persistenced or DCGM, and try again", c.Card, err)
	}
	return nil
}

// startSwitch keeps new shares off a card whose mode is to change. It needs the store's lock.
func (p *Partitions) startSwitch(c *cards.Card, tenants *tenant.Set, enabled bool) (start, leaving bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	view, shares := c.View(), len(tenants.On(c.Card.UUID))
	taken, _ := p.places(c.Card.UUID, tenants, false)
	staying, _ := p.places(c.Card.UUID, tenants, true)
	switch {
	case view.Err != nil:
		err = admit.Refuse(client.CodeInvalid, "%v is unhealthy (%v); see `gpu-shared events`", c.Card, view.Err)
	case view.MIG == nil:
		err = admit.Refuse(client.CodeInvalid, "%v has no MIG; it gives soft shares as it is", c.Card)
	case p.switching[c]:
		err = admit.Refuse(client.CodeNoRoom, "the MIG mode of %v is being changed already; see `gpu-shared mig list`", c.Card)
	case view.MIG.Enabled == enabled: // at most, this calls off a pending change
		start = view.MIG.Pending
	case shares > 0 || len(view.Outsiders) > 0:
		err = admit.Refuse(client.CodeNoRoom, "%v is in use, by %d shares and %d other processes; stop them first (`gpu-shared status` lists them)",
			c.Card, shares, len(view.Outsiders))
	case len(view.MIG.Instances) > 0 || len(taken) > 0:
		err = admit.Refuse(client.CodeNoRoom, "%v has partitions that are not ours to destroy; remove them with `nvidia-smi mig -i %d -dci` and then `-dgi`",
			c.Card, c.Card.Index)
	default:
		start = true
	}
	if start {
		p.switching[c] = true
	}
	return start, len(staying) < len(taken), err
}

func (p *Partitions) switchMode(c *cards.Card, enabled bool) error {
	defer p.locked(func() { delete(p.switching, c) })
	err := c.Card.SetMIGMode(enabled)
	cards.Cards{c}.Sample(p.ctx)
	if err != nil {
		return err
	}
	message := fmt.Sprintf("MIG was turned %s on %v", map[bool]string{true: "on", false: "off"}[enabled], c.Card)
	if layout := c.View().MIG; layout != nil && layout.Pending {
		message += ", from its next reset"
	}
	p.Report(client.Event{Kind: client.EventMIGMode, GPU: c.Card.UUID, Message: message})
	return nil
}

// Enable puts the cards that the config's mig.enable names into MIG mode, if they are idle.
func (p *Partitions) Enable(ctx context.Context, names []string) {
	var listed cards.Cards
	for _, name := range names {
		if name == "all" {
			listed = p.Cards
		} else if c, err := p.Cards.Find(name); err == nil {
			listed = append(listed, c)
		} else {
			p.Log.Warnf("mig.enable: %v", err)
		}
	}
	for _, c := range listed {
		if err := p.SetMode(ctx, c, true); err != nil {
			p.Log.Warnf("mig.enable: %v", err)
		}
	}
}
