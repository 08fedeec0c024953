package supervise

// #cgo CFLAGS: -D_GNU_SOURCE
// #include "native.h"
import "C"

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// caught is a signal that this process got.
type caught struct {
	signal unix.Signal
	sender int
	// fromKernel is set for a terminal's signals and a child's SIGCHLD.
	fromKernel bool
	time       time.Duration // as monotonic gives it
	raw        C.struct_caught
}

func monotonic() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // fails only for an unknown clock
	return time.Duration(now.Nano())
}

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// restoreSignals undoes what Go's runtime did to signals, and gives those that are caught from now on.
func restoreSignals() (<-chan caught, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, fmt.Errorf("making a pipe: %w", err)
	}
	C.restore_signals(C.int(fds[1]))
	signals := make(chan caught)
	go func() {
		pipe := os.NewFile(uintptr(fds[0]), "signals")
		for {
			var raw C.struct_caught
			if _, err := io.ReadFull(pipe, bytesOf(&raw)); err != nil {
				panic(err) // both ends stay open
			}
			signals <- caught{unix.Signal(raw.signal), int(raw.sender), raw.code > 0, time.Duration(raw.time), raw}
		}
	}()
	return signals, nil
}

// suffer takes a signal's default action: this process stops, or ends.
func suffer(s unix.Signal) {
	C.suffer(C.int(s))
}

// sendTo passes a signal on, with the value that it carries. A negative pid is a process group.
func (c caught) sendTo(pid int) {
	C.send_signal(C.int(pid), &c.raw)
}

// cStrings is called a few times in the life of a process, so nothing is freed.
func cStrings(list []string) **C.char {
	if list == nil {
		return nil
	}
	pointers := make([]*C.char, len(list)+1)
	for i, s := range list {
		pointers[i] = C.CString(s)
	}
	return &pointers[0]
}

// forkWithSocket gives a child's pid, and our end of a socket to it.
func forkWithSocket(fork func(socket C.int) (C.int, error)) (int, *os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, fmt.Errorf("making a socket: %w", err)
	}
	defer unix.Close(fds[1])
	_ = unix.SetNonblock(fds[0], true) // for deadlines; it cannot fail on a new socket
	ours := os.NewFile(uintptr(fds[0]), "socket")
	pid, err := fork(C.int(fds[1]))
	if pid < 0 {
		_ = ours.Close()
		return 0, nil, fmt.Errorf("forking: %w", err)
	}
	return int(pid), ours, nil
}

// startCommand starts a child that dies with the calling thread, and catches all signals from then on.
func startCommand(c Command) (int, error) {
	pid, socket, err := forkWithSocket(func(socket C.int) (C.int, error) {
		pid, err := C.fork_command(socket, C.CString(c.Path), cStrings(c.Args), cStrings(c.Env))
		return pid, err
	})
	if err != nil {
		return 0, err
	}
	defer socket.Close()
	c.Forked(pid)
	C.catch_signals()
	_, _ = socket.Write([]byte{0}) // a child that was killed meanwhile is reaped like any other
	var errno C.int
	if _, err := io.ReadFull(socket, bytesOf(&errno)); err == nil {
		return 0, unix.Errno(errno)
	}
	return pid, nil
}

// witness is a child that stays in our process group and blocks every signal. The
// kernel does not tell whether a signal was sent to a process or to its group, but
// one that the witness has too was sent to the group.
type witness struct {
	pid    int
	socket *os.File
}

func startWitness(successor []string) (w witness, err error) {
	w.pid, w.socket, err = forkWithSocket(func(socket C.int) (C.int, error) {
		pid, err := C.fork_witness(socket, cStrings(successor))
		return pid, err
	})
	return w, err
}

// got reports whether the witness got that signal too, from the same sender.
func (w witness) got(c caught) bool {
	return w.ask(C.struct_question{signal: C.int(c.signal)}) == c.sender
}

// wakeUsWith has the witness continue this process once another is no longer
// stopped. It does so until it is next asked.
func (w witness) wakeUsWith(pid int) {
	var question C.struct_question
	copy(bytesOf(&question.stat), fmt.Sprintf("/proc/%d/stat", pid))
	w.ask(question)
}

func (w witness) rest() {
	w.ask(C.struct_question{})
}

// ask gives -1 if the witness has ended. Signals then reach the command, at worst twice.
func (w witness) ask(question C.struct_question) int {
	if _, err := w.socket.Write(bytesOf(&question)); err != nil {
		return -1
	}
	for {
		var answer C.int
		_ = w.socket.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
		switch _, err := io.ReadFull(w.socket, bytesOf(&answer)); {
		case err == nil:
			return int(answer)
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return -1
		}
		// A SIGSTOP to the group stopped it too, and the SIGCONT may have been for us alone.
		_ = unix.Kill(w.pid, unix.SIGCONT)
	}
}

// MayMount reports whether a command could have a mount namespace of its own. A child tries
// it, because a seccomp filter such as systemd's kills the process that makes a forbidden call.
func MayMount() bool {
	return bool(C.may_mount())
}
