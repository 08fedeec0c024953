package node

import (
	"fmt"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/place"
	"gpu-shared.io/gpu-shared/limiter/internal/watchdog"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// SetMIGMode turns MIG on or off on an idle card. Where the card needs a reset
// for that, the mode is left pending: the reset is the operator's to do.
func (n *Node) SetMIGMode(caller Caller, name string, enabled bool) (client.GPUStatus, error) {
	if !caller.Admin {
		return client.GPUStatus{}, refuse(client.CodeForbidden, "only root may change a card's MIG mode")
	}
	names, err := share.ParseDevices(name)
	if err != nil || len(names) != 1 {
		return client.GPUStatus{}, refuse(client.CodeInvalid, "%.64q is not one GPU's index or UUID; `gpu-shared mig list` shows them", name)
	}
	found, err := place.Find(n.names(), names[0])
	if err != nil {
		return client.GPUStatus{}, err
	}
	if err := n.setMIGMode(n.cards[found.Index], enabled); err != nil {
		return client.GPUStatus{}, err
	}
	return n.Status(n.ctx).GPUs[found.Index], nil
}

func (n *Node) setMIGMode(c *card, enabled bool) error {
	n.changing.Lock()
	defer n.changing.Unlock()
	n.settlePartitions()
	watchdog.Refresh(c.Watcher)
	view := c.View()
	switch shares := len(n.tenants.Load().On(c.Card.UUID)); {
	case view.Err != nil:
		return refuse(client.CodeInvalid, "%v is unhealthy (%v); see `gpu-shared events`", c.Card, view.Err)
	case view.MIG == nil:
		return refuse(client.CodeInvalid, "%v has no MIG; it gives soft shares as it is", c.Card)
	case view.MIG.Enabled == enabled && !view.MIG.Pending:
		return nil
	case view.MIG.Enabled == enabled: // this only calls off a pending change
	case shares > 0 || len(view.Outsiders) > 0:
		return refuse(client.CodeNoRoom, "%v is in use, by %d shares and %d other processes; stop them first (`gpu-shared status` lists them)",
			c.Card, shares, len(view.Outsiders))
	case len(view.MIG.Instances) > 0:
		return refuse(client.CodeNoRoom, "%v has partitions that are not ours to destroy; remove them with `nvidia-smi mig -i %d -dci` and then `-dgi`",
			c.Card, c.Card.Index)
	}
	if err := c.Card.SetMIGMode(enabled); err != nil {
		return refuse(client.CodeInternal, "the driver refused to change the MIG mode of %v: %v; stop whatever holds the card, "+
			"such as nvidia-persistenced or DCGM, and try again", c.Card, err)
	}

	watchdog.Refresh(c.Watcher)
	message := fmt.Sprintf("MIG was turned %s on %v", map[bool]string{true: "on", false: "off"}[enabled], c.Card)
	if layout := c.View().MIG; layout != nil && layout.Pending {
		message += ", from its next reset"
	}
	n.Events.Add(client.Event{Kind: client.EventMIGMode, GPU: c.Card.UUID, Message: message})
	return nil
}

// enableListed puts the cards under the config's mig.enable into MIG mode, if they are idle.
func (n *Node) enableListed() {
	var cards []*card
	for _, name := range n.options.Config.EnableMIG {
		if name == "all" {
			cards = n.cards
		} else if found, err := place.Find(n.names(), name); err == nil {
			cards = append(cards, n.cards[found.Index])
		} else {
			n.options.Log.Warnf("mig.enable: %v", err)
		}
	}
	for _, c := range cards {
		if err := n.setMIGMode(c, true); err != nil {
			n.options.Log.Warnf("mig.enable: %v", err)
		}
	}
}
