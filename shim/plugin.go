package shim

import (
	"context"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/allocation"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Member is a container of a pod, as a runtime's plugin is told of it. Spec has the pod's annotations too.
type Member struct {
	Spec                           *specs.Spec
	Namespace, Pod, UID, Container string
	SandboxID                      string
	// SandboxPID is 0 if the runtime keeps no process for the pod.
	SandboxPID int
}

// Key is the same for each try at creating the container, so a later booking replaces an earlier one.
func (m Member) Key() string {
	return m.SandboxID + "/" + m.Container
}

func (n Node) member(m Member) *container {
	c := n.container(m.Spec, m.Key())
	c.pod = &pod{name: m.Pod, namespace: m.Namespace, uid: m.UID, sandboxID: m.SandboxID, container: m.Container}
	return c
}

// EditMember is Edit for a plugin, which is given the spec itself. A plugin cannot change a sandbox, so what
// the shim does for that is done here, for each container.
func (n Node) EditMember(ctx context.Context, m Member) (changed bool, undo func(), err error) {
	if HasShare(m.Spec) {
		return false, func() {}, nil
	}
	sandbox := n.member(m)
	sandbox.id, sandbox.pod.isSandbox = m.SandboxID, true
	sandbox.spec = &specs.Spec{Annotations: m.Spec.Annotations, Process: new(specs.Process), Linux: new(specs.Linux)}
	grant, err := sandbox.book(ctx)
	if err == nil && grant != nil && m.SandboxPID > 0 {
		err = sandbox.daemon.Bind(ctx, grant.Share.ID, client.Binding{PID: m.SandboxPID, Container: m.SandboxID})
	}
	if err != nil {
		sandbox.refused(ctx, err)
		return false, func() {}, err
	}
	return n.member(m).edit(ctx)
}

// AskOf gives what a container asks for, with any limit of another scheduler that is to be enforced. needed
// is false if it should have no share. A request that cannot be read is needed, and empty.
func (n Node) AskOf(m Member) (ask client.Ask, needed bool) {
	c := n.member(m)
	ask = client.Ask{Owner: c.owner(), Minors: GivenMinors(m.Spec)}
	c.describe(&ask)
	request, err := share.Parse(m.Spec.Annotations, m.Spec.Process.Env)
	visible := visibleDevices(m.Spec)
	if err == nil && !allocation.AsksForGPU(request) && visible == "" && len(ask.Minors) == 0 {
		return ask, false
	}
	ask.Visible, _ = share.ParseDevices(visible) // the daemon goes by the devices that it has
	external, errExternal := c.externalLimit(ask, true)
	if err != nil || errExternal != nil {
		return ask, true
	}
	ask.Request = external.Or(request)
	return ask, !external.IsZero() || c.wantsShare(request)
}
