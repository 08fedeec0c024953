package node

import (
	"fmt"
	"reflect"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
)

// settings are the part of the config that can change while the daemon runs.
type settings struct {
	policy admit.Policy
	// sha256 is that of the last file which is in force in full.
	sha256 string
}

func (n *Node) policy() admit.Policy {
	return n.settings.Load().policy
}

func (n *Node) adoptPolicy(c config.Config, sha256 string) {
	policy := admit.PolicyOf(c)
	if n.options.Standalone {
		policy.Standalone, policy.Quota = true, nil
	}
	n.settings.Store(&settings{policy, sha256})
}

// Reload reads the config again, and records what came of that. It stops nothing that runs.
func (n *Node) Reload() {
	report := func(kind client.EventKind, format string, args ...any) {
		n.options.Events.Add(client.Event{Kind: kind, Message: fmt.Sprintf(format, args...)})
	}
	next, err := config.Load(n.options.Config.Path)
	if err != nil {
		report(client.EventWarning, "the daemon keeps its old config: %q", err.Error())
		return
	}
	if reflect.DeepEqual(withoutPolicy(next), withoutPolicy(n.options.Config)) {
		n.adoptPolicy(next, next.SHA256)
		report(client.EventReload, "read %s again", next.Path)
	} else {
		n.adoptPolicy(next, n.settings.Load().sha256)
		report(client.EventWarning, "read placement, [defaults], [max] and [quota] from %s again; its other changes need `systemctl restart gpu-shared`", next.Path)
	}
	n.line.Notify()
	n.booker.Notify()
}

func withoutPolicy(c config.Config) config.Config {
	var none config.Config
	c.SHA256, c.Pack, c.SpreadPods, c.Defaults, c.Max, c.Quota, c.Quotas = "", false, false, none.Defaults, none.Max, none.Quota, nil
	return c
}
