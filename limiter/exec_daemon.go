package limiter

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"time"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// daemonWait covers a restart by systemd, with the time that NVML takes to start.
	daemonWait = 15 * time.Second
	// courtesyWait is for calls that exec can do without, so a stopped daemon holds it up no longer.
	courtesyWait = 3 * time.Second

	enabledUnit = "/etc/systemd/system/multi-user.target.wants/gpu-shared.service"
)

// errNoDaemon means that the command is to run standalone.
var errNoDaemon = errors.New("no daemon books this share")

// daemonIsSetUp reports whether a state folder is meant to have a daemon.
// The lock is there from the daemon's first start after a boot, and the unit before that.
func daemonIsSetUp(stateDir string) bool {
	_, errLock := os.Stat(layout.DaemonLock(stateDir))
	_, errUnit := os.Stat(enabledUnit)
	return errLock == nil || errUnit == nil && filepath.Clean(stateDir) == layout.DefaultStateDir
}

// book asks the daemon for a share. It waits for one that is set up, but does not answer now.
func book(ctx context.Context, stateDir string, ask client.Ask, onQueue func(share.ID)) (grant client.Grant, err error) {
	daemon, socket := client.New(stateDir), layout.Socket(stateDir)
	waiting, cancel := context.WithTimeout(ctx, daemonWait)
	defer cancel()
	notice := time.AfterFunc(2*time.Second, func() {
		fmt.Fprintf(os.Stderr, "gpu-shared: waiting up to %v for the daemon at %s\n", daemonWait, socket)
	})
	defer notice.Stop()

	queued := false
	daemon.OnQueue = onQueue
	daemon.OnWait = func(message string) {
		queued = true
		fmt.Fprintln(os.Stderr, "gpu-shared:", message)
	}
	asked := false
	answered := retry.Until(waiting, 50*time.Millisecond, func() bool {
		// A grant may be slow, as when it makes a partition. This call never is.
		if _, err = daemon.Events(waiting, math.MaxUint64); err == nil {
			if asked {
				releaseLost(waiting, daemon, ask)
			}
			slow := notice.Stop()
			grant, err = daemon.Grant(ctx, ask)
			for queued && client.CodeOf(err) == client.CodeInvalid && releaseLost(ctx, daemon, ask) {
				grant, err = daemon.Grant(ctx, ask)
			}
			if asked = true; slow && isAway(err) {
				notice.Reset(time.Second)
			}
		}
		return !isAway(err) || errors.Is(err, client.ErrDown) && !daemonIsSetUp(stateDir)
	})
	switch {
	case !answered && client.CodeOf(err) != "":
		return grant, err
	case !answered:
		return grant, fmt.Errorf("the daemon at %s did not answer in %v, so the command did not run. Start it with `systemctl restart gpu-shared`, "+
			"or run without booking the memory: `gpu-shared --state-dir /nonexistent exec ...`", socket, daemonWait)
	case errors.Is(err, fs.ErrPermission):
		return grant, fmt.Errorf("this user may not reach the daemon at %s, so the command did not run; open its folder to all users", socket)
	case errors.Is(err, client.ErrDown):
		return grant, errNoDaemon
	}
	return grant, err
}

// isAway reports whether a call failed for a reason that waiting may mend.
func isAway(err error) bool {
	code := client.CodeOf(err)
	return err != nil && !errors.Is(err, fs.ErrPermission) && (code == "" || code == client.CodeNotReady)
}

// releaseLost gives back a share that a daemon booked for us, but died before it could answer.
func releaseLost(ctx context.Context, daemon *client.Client, ask client.Ask) (found bool) {
	status, _ := daemon.Status(ctx) // if this fails, the next grant is refused and says why
	for _, s := range status.Shares {
		if s.Owner.Kind == ask.Owner.Kind && s.Owner.ID == ask.Owner.ID && s.State != client.StateDraining {
			found = daemon.Release(ctx, s.ID) == nil
		}
	}
	return found
}
