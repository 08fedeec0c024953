package limiter

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/supervise"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The statuses of an exec whose command never ran, as env(1) has them.
const (
	statusTimedOut  = 75 // EX_TEMPFAIL of sysexits(3)
	StatusFailed    = 125
	statusCannotRun = 126
	statusNotFound  = 127
)

// statusTimeLimit is that of timeout(1).
const statusTimeLimit = 124

// eventSource is the daemon, or a standalone exec's own stand-in for it.
type eventSource interface {
	Events(ctx context.Context, after uint64) ([]client.Event, error)
	Follow(ctx context.Context, after uint64, handle func(client.Event))
}

// execution is one run of `gpu-shared exec`.
type execution struct {
	paths      Paths
	install    layout.Install
	log        *logrus.Logger
	supervisor *supervise.Supervisor
	ask        client.Ask
	accepted   func(share.ID)
	// timedOut means that the share has reached its time limit.
	timedOut bool
	// namespace means that the command can have a mount namespace of its own.
	namespace bool
}

// Exec runs a command under a share, and gives the status to exit with. It takes over
// this process's signals and children. If a signal ends the command, it ends this process too.
// accepted is given the share's id whenever the request is found to be in the queue, and when it is granted.
func Exec(ctx context.Context, paths Paths, request share.Request, args []string, accepted func(share.ID), log *logrus.Logger) (int, error) {
	supervisor, err := supervise.New(log)
	if err != nil {
		return StatusFailed, err
	}
	owner := share.Owner{Kind: share.KindExec, ID: strconv.Itoa(os.Getpid()), Name: filepath.Base(args[0])}
	ask := client.Ask{Owner: owner, Request: request, Command: text.Command(args)}
	e := execution{paths: paths, log: log, supervisor: supervisor, ask: ask, accepted: accepted}
	status, err := e.run(ctx, args)
	supervisor.Close()
	if !e.timedOut {
		supervisor.DieAsCommand()
	}
	return status, err
}

func (e *execution) run(ctx context.Context, args []string) (int, error) {
	path, err := exec.LookPath(args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return cannotRun(args[0], errors.Unwrap(err))
	}
	if !strings.Contains(path, "/") {
		path = "./" + path
	}
	// Not later: from a new mount namespace, /proc/self/exe ignores a chroot.
	if e.install, err = layout.FindInstall(); err != nil {
		return StatusFailed, err
	}
	nested := leaveOuterShare()
	e.namespace = supervise.MayMount()
	e.ask.Masked = inject.Masked() && !e.namespace
	if err := e.findCards(ctx); err != nil {
		return StatusFailed, err
	}

	daemon := client.New(e.paths.StateDir)
	var from eventSource = daemon
	grant, err := book(ctx, e.paths.StateDir, e.ask, e.accepted)
	switch {
	case errors.Is(err, errNoDaemon) && nested:
		err = errors.New("this already runs under `gpu-shared exec`, and only the daemon can give it a share of its own; run the command as it is")
	case errors.Is(err, errNoDaemon):
		e.log.WithField("stateDir", e.paths.StateDir).Debug("running standalone: no daemon is set up")
		var own *standalone
		if own, err = e.openStandalone(ctx); err == nil {
			defer own.Close()
			from = own
			grant, err = own.Grant(ctx, e.ask)
		}
	case err == nil:
		err = e.supervisor.Prepare(nil)
	}
	if client.CodeOf(err) == client.CodeTimedOut {
		return statusTimedOut, err
	} else if err != nil {
		return StatusFailed, err
	}
	e.log.WithField("share", grant.Share.ID).Debug("granted " + grant.Share.Terms())
	e.accepted(grant.Share.ID)
	if grant.Warning != "" {
		fmt.Fprintln(os.Stderr, "gpu-shared: warning:", grant.Warning)
	}

	printLast := e.printEvents(ctx, from, grant.Share.ID)
	status, err := e.start(grant, supervise.Command{Path: path, Args: args})

	// A daemon that is away finds out by itself that the share has ended.
	ending, interrupted := e.supervisor.Interruptible(ctx)
	defer interrupted()
	ending, cancel := context.WithTimeout(ending, courtesyWait)
	defer cancel()
	if printLast(ending); e.timedOut {
		status = statusTimeLimit
	}
	if from == daemon { // a standalone share goes with its folder
		_ = daemon.Finish(ending, grant.Share.ID, status)
	}
	return status, err
}

func (e *execution) openStandalone(ctx context.Context) (s *standalone, err error) {
	paths := e.paths
	if paths.StateDir, err = makeStandaloneDir(); err != nil {
		return nil, err
	}
	if err := e.supervisor.Prepare(adopter(paths)); err != nil {
		return nil, errors.Join(err, os.Remove(paths.StateDir))
	}
	if e.log.IsLevelEnabled(logrus.DebugLevel) {
		return openStandalone(ctx, paths, e.log)
	}
	return openStandalone(ctx, paths, gpu.Quiet())
}

func cannotRun(name string, err error) (int, error) {
	if withPath, ok := errors.AsType[*fs.PathError](err); ok {
		err = withPath.Err // it would repeat the name, unquoted
	}
	err = fmt.Errorf("cannot run %q: %w", name, err)
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return statusNotFound, err
	}
	return statusCannotRun, err
}

// printEvents writes a share's events to stderr as they happen. The function
// that it gives writes the last of them, and stops.
func (e *execution) printEvents(ctx context.Context, from eventSource, id share.ID) (printLast func(context.Context)) {
	var seen uint64
	show := func(event client.Event) {
		if seen = event.Seq; event.Share == id {
			fmt.Fprintln(os.Stderr, "gpu-shared:", event.Message)
			e.timedOut = e.timedOut || event.Kind == client.EventTimeLimit
		}
	}
	following, stop := context.WithCancel(ctx)
	var follower sync.WaitGroup
	follower.Go(func() { from.Follow(following, 0, show) })
	return func(ctx context.Context) {
		stop()
		follower.Wait()
		last, _ := from.Events(ctx, seen) // with the daemon away, nothing has happened
		for _, event := range last {
			show(event)
		}
	}
}
