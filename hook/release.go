package hook

import (
	"context"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/docker"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// stopGrace is how long a container's room is kept after a stop by hand, which may be the first half of `docker restart`.
const stopGrace = 3 * time.Second

// poststop frees a share's room, unless Docker may restart the container. It never
// fails: the daemon ends every share by itself, and a container must be able to stop without it.
func poststop(ctx context.Context, id share.ID, stdin io.Reader) {
	var record docker.Record
	if state, err := readState(stdin); err == nil {
		if spec, err := readSpec(state.Bundle); err == nil {
			record = docker.Find(spec, state.ID)
		}
	}
	if !record.HasRestartPolicy() {
		release(ctx, id)
		return
	}
	// No hook is told the exit status, and dockerd decides only once we have exited.
	logrus.Debugf("share %q is kept, because Docker may restart its container", id)
	follower := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{layout.HookProgram, "await-restart", string(id), record.Dir, record.State.StartedAt},
		Dir: "/", Env: os.Environ(), SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := follower.Start(); err != nil {
		logrus.Warnf("share %q stays booked for %v, whatever Docker decides: %v", id, layout.RestartGrace, err)
	}
}

// awaitRestart follows Docker's record of a container that has ended, and frees its room if Docker gives it up.
func awaitRestart(ctx context.Context, id share.ID, dir, startedAt string) {
	byHand, lastRunning := false, time.Now()
	retry.For(ctx, layout.RestartGrace, 20*time.Millisecond, func() bool {
		record, err := docker.Read(dir)
		if err == nil && record.State.StartedAt != startedAt {
			return true
		}
		byHand = byHand || record.HasBeenManuallyStopped // dockerd clears it as it starts the container again
		if record.State.Running {
			lastRunning = time.Now()
		}
		removed := err != nil
		if record.MayRestart() || byHand && !removed && time.Since(lastRunning) < stopGrace {
			return false
		}
		release(ctx, id)
		return true
	})
}

func release(ctx context.Context, id share.ID) {
	// Long enough to destroy a partition, and too short for a hung daemon to hold up `docker stop`.
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	err := client.New(layout.StateDir()).Release(ctx, id)
	logrus.Debugf("released share %q (error: %v)", id, err)
}
