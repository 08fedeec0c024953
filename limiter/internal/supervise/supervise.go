// Package supervise runs a command as the root of a process tree that nothing can
// leave. To shells and to senders of signals, this process looks like the command.
//
// The command stays in our process group, so a terminal's signals and the group's
// reach it directly. Only those that were sent to this process alone are passed on.
package supervise

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

var (
	ending   = []unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM}
	stopping = []unix.Signal{unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU}
)

// firstRealTime is the first signal that the kernel queues, rather than merges with one that is pending.
const firstRealTime = 32

// Command is what to run.
type Command struct {
	// Path holds a slash.
	Path      string
	Args, Env []string
	// Forked is called with the command's pid before it runs.
	Forked func(pid int)
}

// Supervisor has this process's signals and children. There can be only one.
type Supervisor struct {
	log       logrus.FieldLogger
	signals   <-chan caught
	inherited []int // descriptors above 2

	witness witness
	// confirmed is when the witness last had each signal.
	confirmed map[unix.Signal]time.Duration

	command int // 0 once reaped; until then its pid cannot be reused
	status  unix.WaitStatus
	ending  unix.Signal // the last signal that asked us to end
}

// New lets signals act on this process as they would on a C program, until Run.
// Call it before this process opens any file.
func New(log logrus.FieldLogger) (s *Supervisor, err error) {
	s = &Supervisor{log: log, confirmed: map[unix.Signal]time.Duration{}}
	entries, _ := os.ReadDir("/proc/self/fd") // without /proc, no share is granted
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && fd > 2 && flags&unix.FD_CLOEXEC == 0 {
			s.inherited = append(s.inherited, fd)
		}
	}
	s.signals, err = restoreSignals()
	return s, err
}

// Prepare must be called once before Run. If this process dies before Close, this
// program is started again with the arguments successor, unless that is nil.
func (s *Supervisor) Prepare(successor []string) (err error) {
	s.witness, err = startWitness(successor)
	return err
}

// Close leaves no process behind.
func (s *Supervisor) Close() {
	if s.witness.pid != 0 {
		_ = unix.Kill(s.witness.pid, unix.SIGKILL)
		_, _ = unix.Wait4(s.witness.pid, nil, unix.WALL, nil)
	}
}

// Run starts a command, in the calling thread's namespaces, and returns when it and all
// its descendants have ended. The command's own end is given as a shell would give it.
func (s *Supervisor) Run(c Command) (status int, err error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 0, fmt.Errorf("becoming a subreaper: %w", err)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if s.command, err = startCommand(c); err != nil {
		return 0, err
	}
	s.log.WithField("pid", s.command).Debug("started the command")
	s.dropFiles()

	var lingering <-chan time.Time
	for {
		select {
		case got := <-s.signals:
			s.pass(got)
		case <-lingering:
			fmt.Fprintln(os.Stderr, "gpu-shared: the command has ended; waiting for the processes that it left running, which are still capped")
		}
		running := s.command != 0
		if !s.reap() {
			break
		}
		if running && s.command == 0 {
			lingering = time.After(2 * time.Second)
			// A command that our signal killed had no chance to pass it on.
			if s.status.Signaled() && s.status.Signal() == s.ending {
				s.signalDescendants(unix.SIGTERM)
			}
		}
	}
	if s.status.Signaled() {
		return 128 + int(s.status.Signal()), nil
	}
	return s.status.ExitStatus(), nil
}

// Interruptible gives a context for what is left to do after Run. A signal that asks us to end, ends it.
func (s *Supervisor) Interruptible(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	since := monotonic()
	go func() {
		defer cancel()
		for ctx.Err() == nil {
			select {
			case <-ctx.Done():
			case c := <-s.signals:
				if slices.Contains(ending, c.signal) && c.time > since {
					return
				}
			}
		}
	}()
	return ctx, cancel
}

// DieAsCommand ends this process by the signal that ended the command, if one
// did. A shell goes by that to stop a loop on Ctrl-C.
func (s *Supervisor) DieAsCommand() {
	if s.status.Signaled() {
		_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // our core must not replace the command's
		suffer(s.status.Signal())
	}
}

// dropFiles leaves the inherited files to the command, so that whoever is at the
// other end of a pipe sees the command close it. We keep stderr for events.
func (s *Supervisor) dropFiles() {
	for _, fd := range s.inherited {
		_ = unix.Close(fd)
	}
	if null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
		_, _, _ = unix.Dup3(null, 0, 0), unix.Dup3(null, 1, 0), unix.Close(null)
	}
}

func (s *Supervisor) pass(c caught) {
	if c.signal == unix.SIGCHLD && c.fromKernel || c.sender == s.witness.pid && !c.fromKernel {
		return
	}
	if slices.Contains(ending, c.signal) {
		s.ending = c.signal
	}
	// Two signals to the group may be two for us and one for the witness.
	toGroup := c.signal < firstRealTime && c.time < s.confirmed[c.signal]
	if !toGroup && s.witness.got(c) {
		toGroup, s.confirmed[c.signal] = true, monotonic()
	}
	s.log.WithFields(logrus.Fields{"signal": int(c.signal), "sender": c.sender, "toGroup": toGroup}).Debug("got a signal")

	switch group, _ := unix.Getpgid(s.command); {
	case s.command == 0 && slices.Contains(ending, c.signal):
		s.signalDescendants(unix.SIGTERM) // a shell starts background jobs deaf to SIGINT and SIGQUIT
	case s.command == 0 && slices.Contains(stopping, c.signal):
		suffer(c.signal)
	case s.command == 0:
	case !toGroup:
		c.sendTo(s.command)
	case group == s.command && os.Getpid() == unix.Getpgrp():
		// It made a group of its own, as timeout(1) does. In our place it would have led ours.
		c.sendTo(-group)
	}
}

// reap collects the children that have ended, and reports whether any is left.
func (s *Supervisor) reap() bool {
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WUNTRACED, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return false
		case pid == 0:
			return true
		case pid == s.command && status.Stopped():
			s.witness.wakeUsWith(pid)
			suffer(status.StopSignal())
			s.witness.rest()
		case pid == s.command:
			s.command, s.status = 0, status
		}
	}
}

func (s *Supervisor) signalDescendants(signal unix.Signal) {
	self := os.Getpid()
	proc.SignalAll(signal, func(pid int) bool {
		_, ours := proc.Ancestor(pid, func(id proc.ID) bool { return id.PID == self })
		return ours
	})
}
