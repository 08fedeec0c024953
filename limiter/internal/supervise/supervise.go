// Package supervise runs a command as the root of a process tree that nothing can leave.
package supervise

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

// passed are the signals that the command gets in our place.
var passed = []unix.Signal{
	unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM,
	unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGWINCH, unix.SIGPWR,
}

// Catch starts to hold the signals that Run passes on. Until it is called, they end this process.
func Catch() <-chan os.Signal {
	signals := make(chan os.Signal, 32)
	for _, s := range passed {
		if !signal.Ignored(s) { // as under nohup: the command inherits that
			signal.Notify(signals, s)
		}
	}
	return signals
}

// Run starts a command and gives its status as a shell would, once it and all
// its descendants have ended. Nothing else in this process may wait for a child.
func Run(path string, args, env []string, signals <-chan os.Signal, stderr io.Writer) (int, error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, fmt.Errorf("becoming a subreaper: %w", err)
	}
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	defer signal.Stop(children)

	// The parent's death signal is sent when the thread that forked ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	command, err := syscall.ForkExec(path, args, &syscall.ProcAttr{
		Env:   env,
		Files: []uintptr{0, 1, 2},
		Sys:   &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return 0, &os.PathError{Op: "running", Path: path, Err: err}
	}
	t := tree{command: command}
	return t.wait(signals, children, stderr), nil
}

// tree is this process's descendants.
type tree struct {
	command int // 0 once reaped; until then its pid cannot be reused
	status  int
	stop    unix.Signal // the last signal that asked us to end
}

func (t *tree) wait(signals, children <-chan os.Signal, stderr io.Writer) int {
	var lingering <-chan time.Time
	for {
		select {
		case received := <-signals:
			if s, ok := received.(unix.Signal); ok {
				t.pass(s)
			}
		case <-lingering:
			fmt.Fprintln(stderr, "gpu-shared: the command has ended; waiting for the processes that it left running, which are still capped")
		case <-children:
			running := t.command != 0
			if !t.reap() {
				return t.status
			}
			if running && t.command == 0 {
				lingering = time.After(2 * time.Second)
				// A command that our signal killed had no chance to pass it on.
				if t.stop != 0 && t.status == 128+int(t.stop) {
					signalDescendants(unix.SIGTERM)
				}
			}
		}
	}
}

func (t *tree) pass(s unix.Signal) {
	stops := s == unix.SIGHUP || s == unix.SIGINT || s == unix.SIGQUIT || s == unix.SIGTERM
	if stops {
		t.stop = s
	}
	switch {
	case t.command == 0 && stops:
		signalDescendants(unix.SIGTERM) // a shell starts background jobs deaf to SIGINT and SIGQUIT
	case t.command == 0:
	case (s == unix.SIGINT || s == unix.SIGQUIT || s == unix.SIGWINCH) && inForeground():
		// The terminal has sent it to the command too, and a second Ctrl-C means more than one.
	default:
		_ = unix.Kill(t.command, s)
	}
}

// reap collects the children that have ended, and reports whether any is left.
func (t *tree) reap() bool {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return false
		case pid == 0:
			return true
		case pid == t.command && status.Signaled():
			t.command, t.status = 0, 128+int(status.Signal())
		case pid == t.command:
			t.command, t.status = 0, status.ExitStatus()
		}
	}
}

func signalDescendants(s unix.Signal) {
	self := os.Getpid()
	proc.SignalAll(s, func(pid int) bool {
		_, ours := proc.Ancestor(pid, func(id proc.ID) bool { return id.PID == self })
		return ours
	})
}

func inForeground() bool {
	tty, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(tty)
	foreground, err := unix.IoctlGetUint32(tty, unix.TIOCGPGRP)
	return err == nil && int(foreground) == unix.Getpgrp()
}
