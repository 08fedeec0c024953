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
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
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

func (p Paths) options(log *logrus.Logger) (node.Options, error) {
	options := node.Options{Log: log}
	var errs [3]error
	options.Config, errs[0] = config.Load(p.Config)
	options.StateDir, errs[1] = filepath.Abs(p.StateDir)
	options.DriverRoot, errs[2] = filepath.Abs(p.DriverRoot)
	return options, errors.Join(errs[:]...)
}

// Serve runs the daemon until ctx ends. Its shares outlive it. It reads its config again at each signal in reload.
func Serve(ctx context.Context, paths Paths, reload <-chan os.Signal, log *logrus.Logger) error {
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
	options.Serving = ctx

	// With a driver, the socket appears only once the node can serve.
	starting := &startingNode{options: options}
	defer starting.close()
	if err := starting.try(ctx); err != nil {
		return err
	}
	joins, err := listen(layout.JoinSocket(options.StateDir))
	if err != nil {
		return err
	}
	defer os.Remove(layout.JoinSocket(options.StateDir))
	go server.ServeJoins(ctx, joins, starting.get, options.Events)
	if options.StateDir == layout.DefaultStateDir || layout.ServesHost(options.StateDir) {
		go server.ServeAbstractJoins(ctx, options.StateDir, starting.get, options.Events)
	}
	listener, err := listen(socket)
	if err != nil {
		return err
	}
	defer os.Remove(socket)
	go tellSystemd(ctx, client.New(options.StateDir), log)

	install, err := layout.FindInstall()
	if err != nil {
		return err
	}
	routes, scrapes := server.Handler(starting.get, options.Events), metrics.Handler(starting.status, log)
	routes.Handle("GET /metrics", scrapes)
	server.AddCommands(routes, filepath.Join(install.Bin, "gpu-shared"),
		"--config", options.Config.Path, "--state-dir", options.StateDir, "--driver-root", options.DriverRoot)

	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return server.Serve(ctx, listener, routes, options.Events) })
	tasks.Go(func() error {
		n, err := starting.await(ctx)
		if n == nil {
			return err
		}
		status := n.Status(ctx)
		for _, card := range status.GPUs {
			log.WithFields(logrus.Fields{"index": card.Index, "uuid": card.UUID, "usable": card.Usable, "problem": card.Problem}).Info(card.Name)
		}
		log.WithFields(logrus.Fields{"socket": socket, "driver": status.Driver, "shares": len(status.Shares)}).Info("ready")
		if address := options.Config.MetricsAddress; address != "" {
			go metrics.Serve(ctx, address, scrapes, log)
		}
		for {
			select {
			case <-reload:
				n.Reload()
			case <-ctx.Done():
				return nil
			}
		}
	})
	return tasks.Wait()
}

// startingNode is a node that may still be waiting for the driver, as at boot.
type startingNode struct {
	options node.Options

	mu      sync.Mutex
	node    *node.Node // guarded by mu
	missing error      // why there is no node yet; guarded by mu
}

func (s *startingNode) get() (*node.Node, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.node, s.missing
}

func (s *startingNode) status(ctx context.Context) (client.Status, error) {
	n, err := s.get()
	if err != nil {
		return client.Status{}, err
	}
	return n.Status(ctx), nil
}

// try opens the node if the driver is there. It gives only an error that waiting would not mend.
func (s *startingNode) try(ctx context.Context) error {
	n, err := node.Open(ctx, s.options)
	if err != nil && !errors.Is(err, node.ErrNoDriver) {
		return err
	}
	if _, last := s.get(); err != nil && ctx.Err() == nil && (last == nil || last.Error() != err.Error()) {
		s.options.Log.Warnf("waiting, because %v", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.node, s.missing = n, err
	return nil
}

// await gives no node and no error if ctx ends first.
func (s *startingNode) await(ctx context.Context) (n *node.Node, err error) {
	for n, _ = s.get(); n == nil && err == nil && retry.Sleep(ctx, time.Second/2); n, _ = s.get() {
		err = s.try(ctx)
	}
	return n, err
}

func (s *startingNode) close() {
	if n, _ := s.get(); n != nil {
		n.Close()
	}
}

// tellSystemd says that the daemon is ready, and then that it lives for as long as it
// answers on its own socket. It does both with a card hung or no driver, which no restart would mend.
func tellSystemd(ctx context.Context, self *client.Client, log logrus.FieldLogger) {
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady) // without systemd there is nobody to tell
	timeout, _ := daemon.SdWatchdogEnabled(false)
	if timeout == 0 {
		return
	}
	for tick := time.Tick(timeout / 4); ctx.Err() == nil; <-tick {
		if _, err := self.Status(ctx); err == nil || client.CodeOf(err) == client.CodeNotReady {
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
	lock, err := os.OpenFile(layout.DaemonLock(dir), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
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
