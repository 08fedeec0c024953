package doctor

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/cmd/gpu-shared/internal/setup"
	"gpu-shared.io/gpu-shared/internal/layout"
)

// checkNRI says nothing on a node that does not use the plugin.
func (v *visit) checkNRI(context.Context) {
	lock, err := os.Open(layout.NRILock(v.paths.StateDir))
	if err != nil {
		return
	}
	v.usesNRI = true
	connected := errors.Is(unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
	if _ = lock.Close(); connected {
		v.note(Pass, "", "the plugin is connected to the runtime")
	} else {
		v.note(Fail, "see the log of this node's gpu-shared pod; if the chart has been removed, delete "+lock.Name(), "the plugin is not connected, so pods' requests are not seen")
	}
	if p, found := errors.AsType[*setup.Problem](setup.CheckPluginRequired()); found {
		v.note(Warn, p.Fix, "%v. While the plugin is away, a pod that gets its GPU from another runtime or plugin starts with no cap, and has none until it is back", p.Cause)
	} else {
		v.note(Pass, "", "the runtime starts no container without the plugin")
	}
}
