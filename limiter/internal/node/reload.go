package node

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"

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

func (n *Node) adoptPolicy(c config.Config, sha256 string) error {
	policy := admit.PolicyOf(c)
	if n.options.Standalone {
		policy.Standalone, policy.Quota, policy.GroupQuota = true, nil, nil
	} else if gids, err := c.Groups(); err != nil {
		return err
	} else if len(gids) > 0 {
		names := slices.Sorted(maps.Keys(gids))
		policy.Groups = func(user string) []string {
			own := n.users.Groups(user)
			return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !slices.Contains(own, gids[name]) })
		}
	}
	n.lookUpGroups(policy, n.activeUsers())
	n.settings.Store(&settings{policy, sha256})
	return nil
}

// activeUsers gives those that have a share or wait for one.
func (n *Node) activeUsers() (names []string) {
	for _, t := range n.store.Tenants().All() {
		names = append(names, t.Share.User)
	}
	for _, w := range n.line.Requests() {
		names = append(names, w.Ask.Request.User)
	}
	return names
}

// lookUpGroups is for users whose requests were made before the policy was.
func (n *Node) lookUpGroups(policy admit.Policy, users []string) {
	if policy.Groups == nil {
		return
	}
	var all sync.WaitGroup
	for _, name := range slices.Compact(slices.Sorted(slices.Values(users))) {
		all.Go(func() {
			if err := n.users.LookUpGroups(context.Background(), name); err != nil {
				n.options.Events.Add(client.Event{Kind: client.EventWarning, User: name, Message: fmt.Sprintf(
					"the shares of user %q count for no group until that user's next request, or a reload: %v; check `id`", name, err,
				)})
			}
		})
	}
	all.Wait()
}

// Reload reads the config again, and records what came of that. It stops nothing that runs.
func (n *Node) Reload() {
	report := func(kind client.EventKind, format string, args ...any) {
		n.options.Events.Add(client.Event{Kind: kind, Message: fmt.Sprintf(format, args...)})
	}
	next, err := config.Load(n.options.Config.Path)
	whole, sha256 := reflect.DeepEqual(withoutPolicy(next), withoutPolicy(n.options.Config)), n.settings.Load().sha256
	if whole {
		sha256 = next.SHA256
	}
	if err == nil {
		err = n.adoptPolicy(next, sha256)
	}
	switch {
	case err != nil:
		report(client.EventWarning, "the daemon keeps its old config: %q", err.Error())
	case whole:
		report(client.EventReload, "read %s again", next.Path)
	default:
		report(client.EventWarning, "read placement, [defaults], [max] and [quota] from %s again; its other changes need `systemctl restart gpu-shared`", next.Path)
	}
	n.line.Notify()
	n.booker.Notify()
}

func withoutPolicy(c config.Config) config.Config {
	var none config.Config
	c.SHA256, c.Pack, c.SpreadPods, c.Defaults, c.Max, c.Quota, c.Quotas = "", false, false, none.Defaults, none.Max, none.Quota, nil
	c.UserMax, c.GroupMax, c.GroupQuotas = nil, nil, nil
	return c
}
