package limiter

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/inject"
	"gpu-shared.io/gpu-shared/limiter/internal/supervise"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const libraryPath = "LD_LIBRARY_PATH"

// start runs the command in the share, until it and its descendants have ended.
func (e *execution) start(grant client.Grant, command supervise.Command) (status int, err error) {
	command.Forked = func(pid int) {
		if err := tenant.Mark(pid, &grant.Share); err != nil {
			fmt.Fprintf(os.Stderr, "gpu-shared: warning: if exec is killed, the command's children will lose their share (%v); "+
				"lift the hard limit on file locks (`ulimit -Hx`)\n", err)
		}
	}
	onOwnThread(func() {
		if command.Env, err = e.enter(grant); err != nil {
			status = StatusFailed
		} else if status, err = e.supervisor.Run(command); err != nil {
			status, err = cannotRun(command.Args[0], err)
		}
	})
	return status, err
}

// onOwnThread calls f on a thread that ends with it, so that f may change its namespaces.
func onOwnThread(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			f()
			return
		}
		// The first thread never ends, and /proc/self shows its namespaces.
		defer runtime.UnlockOSThread()
		onOwnThread(f)
	}()
	<-done
}

// enter readies the calling thread to start the command, and gives the command's environment.
func (e *execution) enter(grant client.Grant) ([]string, error) {
	env := os.Environ()
	for _, edit := range grant.Edits.Env {
		name, value, _ := strings.Cut(edit, "=")
		if name == libraryPath {
			ours, err := e.libraryDirs(&grant.Share, value)
			if err != nil {
				return nil, err
			}
			edit = name + "=" + ours
			if own := os.Getenv(name); own != "" {
				edit += ":" + own
			}
		}
		env = append(slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }), edit)
	}
	return env, nil
}

// libraryDirs gives what goes first on LD_LIBRARY_PATH, for a share whose folder is dir.
func (e *execution) libraryDirs(s *share.Share, dir string) (string, error) {
	if !inject.IsExecDir(dir) {
		return "", fmt.Errorf("the daemon's folder %s cannot be reached from here, so no cap would hold; run this on the host", dir)
	}
	// This comes first: from a new mount namespace, /proc/self/exe ignores a chroot.
	install, err := layout.FindInstall()
	if err != nil {
		return "", err
	}
	masked, err := inject.MaskDriver(install, s, dir)
	if !errors.Is(err, inject.ErrNoNamespace) {
		return masked, err
	}
	e.log.WithError(err).Debug("the command gets the intercept library through LD_LIBRARY_PATH alone")
	refuse, err := inject.RefuseDir(install)
	return dir + ":" + refuse, err
}
