package limiter

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/supervise"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// The statuses of an exec whose command never ran, as env(1) has them.
const (
	StatusFailed    = 125
	statusCannotRun = 126
	statusNotFound  = 127
)

const libraryPath = "LD_LIBRARY_PATH"

// grantor is the daemon, or the limiter of a lone exec.
type grantor interface {
	Grant(ctx context.Context, ask client.Ask) (client.Grant, error)
	Release(ctx context.Context, id share.ID) error
	Events(ctx context.Context, after uint64) ([]client.Event, error)
	Follow(ctx context.Context, after uint64, handle func(client.Event))
}

// Exec runs a command under a share, and gives the status to exit with. It
// takes over this process's signals and children.
func Exec(ctx context.Context, paths Paths, request share.Request, args []string) (int, error) {
	path, err := exec.LookPath(args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return statusOf(err), fmt.Errorf("cannot run %q: %w", args[0], errors.Unwrap(err))
	}
	ask, err := execAsk(request, path)
	if err != nil {
		return StatusFailed, err
	}
	signals := supervise.Catch()

	var from grantor = client.New(paths.StateDir)
	grant, err := from.Grant(ctx, ask)
	if forbidden := client.CodeOf(err) == client.CodeForbidden; forbidden || errors.Is(err, client.ErrDown) {
		if forbidden || errors.Is(err, fs.ErrPermission) {
			fmt.Fprintf(os.Stderr, "gpu-shared: warning: the cap will hold, but is not booked with the daemon at %s: %v\n",
				layout.Socket(paths.StateDir), err)
		}
		alone, openErr := openLone(ctx, paths)
		if openErr != nil {
			return StatusFailed, openErr
		}
		defer alone.Close()
		from = alone
		grant, err = from.Grant(ctx, ask)
	}
	if err != nil {
		return StatusFailed, err
	}
	defer func() { _ = from.Release(ctx, grant.Share.ID) }() // a daemon that is away finds out later

	env, err := execEnv(os.Environ(), grant.Edits.Env)
	if err != nil {
		return StatusFailed, err
	}
	defer printEvents(ctx, from, grant.Share.ID)()
	status, err := supervise.Run(path, args, env, signals, os.Stderr)
	if err != nil {
		return statusOf(err), err
	}
	return status, nil
}

func statusOf(err error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return statusNotFound
	}
	return statusCannotRun
}

func execAsk(request share.Request, path string) (client.Ask, error) {
	ask := client.Ask{
		Owner:   share.Owner{Kind: share.KindExec, ID: strconv.Itoa(os.Getpid()), Name: filepath.Base(path)},
		Request: request,
	}
	if slices.ContainsFunc(filepath.SplitList(os.Getenv(libraryPath)), inject.IsExecDir) {
		return ask, errors.New("this already runs under `gpu-shared exec`, and shares do not nest; run the command as it is")
	}
	// A scheduler such as Slurm says by this which cards a job may use.
	if visible, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		var err error
		if ask.Visible, err = share.ParseDevices(visible); err != nil {
			return ask, fmt.Errorf("CUDA_VISIBLE_DEVICES names no GPU to choose from (%w); correct it or unset it", err)
		}
	}
	return ask, nil
}

// execEnv applies a grant's variables to an environment.
func execEnv(env, edits []string) ([]string, error) {
	for _, edit := range edits {
		name, value, _ := strings.Cut(edit, "=")
		if name == libraryPath {
			if !inject.IsExecDir(value) {
				return nil, fmt.Errorf("the daemon's folder %s cannot be reached from here, so no cap would hold; run this on the host", value)
			}
			if own := os.Getenv(name); own != "" {
				edit += ":" + own
			}
		}
		env = append(slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }), edit)
	}
	return env, nil
}

// printEvents writes a share's events to stderr as they happen. The function
// that it gives writes the last of them, and stops.
func printEvents(ctx context.Context, from grantor, id share.ID) (finish func()) {
	var seen uint64
	show := func(event client.Event) {
		if seen = event.Seq; event.Share == id {
			fmt.Fprintln(os.Stderr, "gpu-shared:", event.Message)
		}
	}
	following, stop := context.WithCancel(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		from.Follow(following, 0, show)
	}()
	return func() {
		stop()
		<-stopped
		last, _ := from.Events(ctx, seen) // with the daemon away, nothing has happened
		for _, event := range last {
			show(event)
		}
	}
}
