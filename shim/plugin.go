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

// NeedsShare reports whether a container asks for a share, or has a limit from another scheduler that is to be enforced.
func (n Node) NeedsShare(m Member) bool {
	request, err := share.Parse(m.Spec.Annotations, m.Spec.Process.Env)
	if err != nil || allocation.AsksForGPU(request) {
		return true
	}
	visible := visibleDevices(m.Spec)
	ask := client.Ask{Minors: givenMinors(m.Spec)}
	if visible == "" && len(ask.Minors) == 0 {
		return false
	}
	external, err := n.member(m).externalLimit(ask, true)
	return err != nil || !external.IsZero() || !request.IsZero()
}
