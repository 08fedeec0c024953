package node

import (
	"context"
	"fmt"
	"strings"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// changeCard does to one card what only root may, and gives its status after that.
func (n *Node) changeCard(ctx context.Context, caller Caller, name, what string, change func(*cards.Card) error) (client.GPUStatus, error) {
	if !caller.Admin {
		return client.GPUStatus{}, admit.Refuse(client.CodeForbidden, "only root may %s", what)
	}
	names, err := share.ParseDevices(name)
	if err != nil || len(names) != 1 {
		return client.GPUStatus{}, admit.Refuse(client.CodeInvalid, "%.64q is not one GPU's index or UUID; `gpu-shared status` shows them", strings.TrimSpace(name))
	}
	c, err := n.cards.Find(names[0])
	if err == nil {
		err = change(c)
	}
	if err != nil {
		return client.GPUStatus{}, err
	}
	return n.Status(ctx).GPUs[c.Card.Index], nil
}

// SetMIGMode turns MIG on or off on an idle card.
func (n *Node) SetMIGMode(ctx context.Context, caller Caller, name string, enabled bool) (client.GPUStatus, error) {
	return n.changeCard(ctx, caller, name, "change a card's MIG mode", func(c *cards.Card) error { return n.partitions.SetMode(ctx, c, enabled) })
}

// Cordon keeps new shares off a card, or lets it take them again if cordon is nil.
func (n *Node) Cordon(ctx context.Context, caller Caller, name string, cordon *client.Cordon) (client.GPUStatus, error) {
	const maxReason = 200
	return n.changeCard(ctx, caller, name, "cordon or uncordon a card", func(c *cards.Card) error {
		var reason *string
		event := client.Event{Kind: client.EventUncordon, GPU: c.Card.UUID, Message: fmt.Sprintf("%v is no longer cordoned", c.Card)}
		if cordon != nil {
			reason = new(strings.TrimSpace(cordon.Reason))
			if event.Kind, event.Message = client.EventCordon, fmt.Sprintf("%v is cordoned, and takes no new shares", c.Card); *reason != "" {
				event.Message += fmt.Sprintf(": %q", *reason)
			}
		}
		switch {
		case c.Card.UUID == "":
			return admit.Refuse(client.CodeInvalid, "NVML gave no UUID for %v, so it takes no shares as it is, and cannot be told from another card; see `gpu-shared doctor`", c.Card)
		case reason == nil && !c.Cordoned():
			return nil
		case reason != nil && len(*reason) > maxReason:
			return admit.Refuse(client.CodeInvalid, "the reason may be %d bytes at most; shorten it", maxReason)
		}
		if err := c.SetCordon(layout.CordonDir(n.options.StateDir), reason); err != nil {
			return err
		}
		n.options.Events.Add(event)
		n.line.Notify()
		n.booker.Notify()
		return nil
	})
}
