package node

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Adopt gives a running container a share with no library, on the cards that it has. If that cannot be booked, or
// cannot hold its terms, it kills the container: kubelet's next start of it passes through us.
func (n *Node) Adopt(ctx context.Context, caller Caller, a client.Adoption) (adopted client.Adopted, _ error) {
	if !caller.Admin || a.Ask.Namespace == "" {
		return adopted, admit.Refuse(client.CodeForbidden, "only root may have a container adopted, and only one of a pod")
	}
	ctx, pid := context.WithoutCancel(ctx), a.Binding.PID // a caller that leaves is no reason to kill
	if _, err := proc.ReadStat(pid); err != nil || n.store.Tenants().Of(pid) != "" {
		return adopted, nil //nolint:nilerr // it has ended
	}
	cgroup, err := proc.NamedCgroup(pid, a.Binding.Container)
	if err != nil {
		return adopted, admit.Refuse(client.CodeInvalid, "%v cannot be found: %v", a.Ask.Owner, err)
	}
	ask := client.Ask{Owner: a.Ask.Owner, Request: a.Ask.Request, Namespace: a.Ask.Namespace, Pod: a.Ask.Pod, Container: a.Ask.Container, NoLibrary: true}
	ask.Owner.Kind, ask.Request.Devices, ask.Request.Containers = share.KindContainer, nil, nil
	for _, c := range n.cards {
		_, err := os.Lstat(fmt.Sprintf("/proc/%d/root/dev/nvidia%d", pid, c.Card.DeviceMinor()))
		if err == nil && devices.Allow(a.Ask.Visible, c.Card.Index, c.Card.UUID) {
			ask.Request.Devices = append(ask.Request.Devices, c.Card.UUID)
		}
	}
	if ask.Request.GPUs = len(ask.Request.Devices); ask.Request.GPUs == 0 {
		return client.Adopted{NoGPU: true}, nil
	}
	grant, err := n.Grant(ctx, caller, ask)
	if err == nil {
		if err = n.shares.Bind(ctx, grant.Share.ID, a.Binding, func(int) (proc.Cgroup, error) { return cgroup, nil }); err == nil {
			return client.Adopted{Share: grant.Share.ID}, nil
		}
		_ = n.shares.Release(ctx, caller, grant.Share.ID, nil) // or else it expires
	}
	if n.store.Tenants().Of(pid) != "" { // in an upgrade, two plugins ask
		return adopted, nil
	}
	n.options.Events.AddAbout(client.EventStop, ask.Owner, ask.Namespace, fmt.Sprintf("killed, as it ran with no cap and could not be given one: %v", err))
	inside := func(pid int) bool { dir, err := proc.CgroupDir(pid); return err == nil && cgroup.Covers(dir) }
	retry.For(ctx, 10*time.Second, 50*time.Millisecond, func() bool { return proc.SignalAll(unix.SIGKILL, inside) == 0 || cgroup.Empty() })
	return client.Adopted{Killed: err.Error()}, nil
}
