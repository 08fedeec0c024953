package proc

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Wait returns nil once the process has ended, which need not be our child. It
// takes no thread, and does not poll.
func (id ID) Wait(ctx context.Context) error {
	p, err := id.Open()
	if errors.Is(err, ErrGone) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := unix.SetNonblock(p.fd, true); err != nil {
		p.Close()
		return err
	}
	file := os.NewFile(uintptr(p.fd), "pidfd")
	defer file.Close()
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Unix(1, 0)) })()
	return conn.Read(func(uintptr) bool { return !p.Alive() })
}

// Ancestor gives the nearest ancestor of a process for which match is true.
func Ancestor(pid int, match func(ID) bool) (ID, bool) {
	// A parent that ends midway breaks the chain, and its children move up it.
	const tries = 3
	for range tries {
		child, err := ReadStat(pid)
		if err != nil {
			break
		}
		for child.Parent != 0 {
			parent, err := ReadStat(child.Parent)
			if err != nil || parent.Start > child.Start {
				break
			}
			if match(parent.ID) {
				return parent.ID, true
			}
			child = parent
		}
		if child.Parent == 0 {
			break
		}
	}
	return ID{}, false
}

// SignalAll signals each process for which match is true, and gives their number.
func SignalAll(signal unix.Signal, match func(pid int) bool) int {
	count := 0
	for _, pid := range PIDs() {
		// The pidfd comes first: if the signal finds it alive, match saw the same process.
		p, err := Open(pid)
		if err != nil {
			continue
		}
		if match(pid) && p.Signal(signal) == nil {
			count++
		}
		p.Close()
	}
	return count
}
