// Package limiter runs the daemon, and commands under a share.
package limiter

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/metrics"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/internal/server"
)

// Paths are where the limiter finds its things.
type Paths struct {
	Config     string
	StateDir   string
	DriverRoot string
}

func (p Paths) options(log logrus.FieldLogger) (node.Options, error) {
	options := node.Options{Log: log}
	var errs [3]error
	options.Config, errs[0] = config.Load(p.Config)
	options.StateDir, errs[1] = filepath.Abs(p.StateDir)
	options.DriverRoot, errs[2] = filepath.Abs(p.DriverRoot)
	return options, errors.Join(errs[:]...)
}

// Serve runs the daemon until ctx ends. Its shares outlive it.
func Serve(ctx context.Context, paths Paths, log logrus.FieldLogger) error {
	options, err := paths.options(log)
	if err != nil {
		return err
	}
	lock, err := lockStateDir(options.StateDir)
	if err != nil {
		return err
	}
	defer lock.Close()
	socket := layout.Socket(options.StateDir)
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}

	if options.Events, err = events.Open(events.Path(options.StateDir), log); err != nil {
		return err
	}
	defer options.Events.Close()
	n, err := node.Open(ctx, options)
	if err != nil {
		return err
	}
	defer n.Close()
	listener, err := listen(socket)
	if err != nil {
		return err
	}
	defer os.Remove(socket)

	status := n.Status(ctx)
	for _, card := range status.GPUs {
		log.WithFields(logrus.Fields{"index": card.Index, "uuid": card.UUID, "usable": card.Usable, "problem": card.Problem}).Info(card.Name)
	}
	log.WithFields(logrus.Fields{"socket": socket, "driver": status.Driver, "shares": len(status.Shares)}).Info("ready")
	if address := options.Config.MetricsAddress; address != "" {
		go metrics.Serve(ctx, address, func() client.Status { return n.Status(ctx) }, log)
	}
	go tellSystemd(ctx, n, client.New(options.StateDir), log)
	return server.Serve(ctx, listener, n)
}

// tellSystemd says that the daemon is ready, and then that it lives for as long
// as it can grant, and answers on its own socket. It does both with a card hung,
// which no restart would mend.
func tellSystemd(ctx context.Context, n *node.Node, self *client.Client, log logrus.FieldLogger) {
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady) // without systemd there is nobody to tell
	patience, _ := daemon.SdWatchdogEnabled(false)
	if patience == 0 {
		return
	}
	for tick := time.Tick(patience / 4); ctx.Err() == nil; <-tick {
		n.Ping()
		if _, err := self.Status(ctx); err == nil {
			_, _ = daemon.SdNotify(false, daemon.SdNotifyWatchdog)
		} else if ctx.Err() == nil {
			log.WithError(err).Error("not answering on its own socket; systemd will start it again")
		}
	}
}

// lockStateDir makes the folder ours for as long as the file stays open.
func lockStateDir(dir string) (*os.File, error) {
	defer unix.Umask(unix.Umask(0o022)) // anyone may reach the socket
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("%w; run the daemon as root, or give --state-dir", err)
	}
	lock, err := os.OpenFile(filepath.Join(dir, "daemon.lock"), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, fmt.Errorf("%w; run the daemon as root, or give --state-dir", err)
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = lock.Close()
		return nil, fmt.Errorf("another daemon uses %s (%w); stop it, or give another --state-dir", dir, err)
	}
	return lock, nil
}

// listen makes a socket that is open to all from the moment that it has its name.
func listen(path string) (*net.UnixListener, error) {
	if most := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > most {
		return nil, fmt.Errorf("the socket's path %s is longer than %d bytes; give a shorter --state-dir", path, most)
	}
	draft := filepath.Join(filepath.Dir(path), ".sock")
	_ = os.Remove(draft)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: draft, Net: "unix"})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Chmod(draft, 0o666), os.Rename(draft, path)); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}
