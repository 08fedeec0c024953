package limiter

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

const standalonePrefix = "gpu-shared-"

// standalone does the daemon's work for one exec, inside its process and in a temporary folder.
type standalone struct {
	node   *node.Node
	events *events.Journal
	dir    *os.File
}

func makeStandaloneDir() (string, error) {
	dir, err := os.MkdirTemp("", standalonePrefix)
	if err != nil {
		return "", fmt.Errorf("%w; set TMPDIR to a folder that you can write", err)
	}
	return dir, nil
}

// openStandalone takes over paths.StateDir, which makeStandaloneDir made.
func openStandalone(ctx context.Context, paths Paths, log *logrus.Logger) (_ *standalone, err error) {
	s := new(standalone)
	if s.dir, err = os.OpenFile(paths.StateDir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0); err != nil {
		return nil, err
	}
	// If a cleaner removed the folder, another user may have taken its name.
	var stat unix.Stat_t
	if unix.Fstat(int(s.dir.Fd()), &stat) != nil || int(stat.Uid) != os.Geteuid() || !strings.HasPrefix(filepath.Base(paths.StateDir), standalonePrefix) {
		return nil, errors.Join(fmt.Errorf("%q is not the folder of a standalone exec of yours", paths.StateDir), s.dir.Close())
	}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	_ = unix.Flock(int(s.dir.Fd()), unix.LOCK_SH) // systemd-tmpfiles leaves a locked folder alone

	options, err := paths.options(log)
	// The command may change its user, and must still reach its library.
	if err := errors.Join(err, s.dir.Chmod(0o711)); err != nil {
		return nil, err
	}
	if s.events, err = events.Open(events.Path(options.StateDir), log); err != nil {
		return nil, err
	}
	options.Standalone, options.Events = true, s.events
	s.node, err = node.Open(ctx, options)
	return s, err
}

func (s *standalone) Close() {
	if s.node != nil {
		s.node.Close()
	}
	if s.events != nil {
		s.events.Close()
	}
	_, _ = os.RemoveAll(s.dir.Name()), s.dir.Close()
}

func (s *standalone) Grant(ctx context.Context, ask client.Ask) (client.Grant, error) {
	self, err := proc.ReadStat(os.Getpid())
	if err != nil {
		return client.Grant{}, fmt.Errorf("reading /proc: %w; mount it", err)
	}
	return s.node.Grant(ctx, node.Caller{UID: os.Geteuid(), Process: self.ID, Admin: true}, ask)
}

func (s *standalone) Events(ctx context.Context, after uint64) ([]client.Event, error) {
	now, cancel := context.WithCancel(ctx)
	cancel()
	return s.events.After(now, after), nil
}

func (s *standalone) Follow(ctx context.Context, after uint64, handle func(client.Event)) {
	for ctx.Err() == nil {
		for _, event := range s.events.After(ctx, after) {
			handle(event)
			after = event.Seq
		}
	}
}

// Survey gives the cards as this process finds them, with no daemon. It knows of no share.
func Survey(ctx context.Context, paths Paths) (status client.Status, err error) {
	if paths.StateDir, err = makeStandaloneDir(); err != nil {
		return status, err
	}
	s, err := openStandalone(ctx, paths, gpu.Quiet())
	if err != nil {
		return status, err
	}
	defer s.Close()
	return s.node.Status(ctx), nil
}

// AdoptFlag is the hidden flag of `gpu-shared exec` that calls Adopt.
const AdoptFlag = "adopt"

// Adopt watches the processes that a standalone exec left when it was killed, as a
// daemon does after a restart. When they have ended it removes paths.StateDir.
func Adopt(ctx context.Context, paths Paths) error {
	s, err := openStandalone(ctx, paths, gpu.Quiet())
	if err != nil {
		return err
	}
	defer s.Close()
	retry.Until(ctx, time.Second, func() bool { return len(s.node.Status(ctx).Shares) == 0 })
	return nil
}

// adopter gives the command line that calls Adopt.
func adopter(paths Paths) []string {
	return []string{os.Args[0], "--config", paths.Config, "--state-dir", paths.StateDir, "--driver-root", paths.DriverRoot, "exec", "--" + AdoptFlag}
}
