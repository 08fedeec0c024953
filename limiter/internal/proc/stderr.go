package proc

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// tellers bounds the threads that tenants can stall, with a stderr on a FUSE
// file system that never answers.
var tellers = make(chan struct{}, 16)

// Tell writes a line to the stderr of a process if that is safe, and gives up
// after patience. The text must fit a pipe's atomic write.
func (p *Process) Tell(line string, patience time.Duration) {
	// A copy of the process's own descriptor: unlike a path, it cannot be swapped
	// after we have looked at it.
	if fd, err := unix.PidfdGetfd(p.fd, unix.Stderr, 0); err == nil && !briefly(patience, func() { writeIfSafe(fd, line+"\n"); _ = unix.Close(fd) }) {
		_ = unix.Close(fd)
	}
}

// AppendLine adds a line to a plain file that a tenant can write too, and returns after patience at the latest.
func AppendLine(path, line string, patience time.Duration) {
	briefly(patience, func() {
		const most = 1 << 20 // a tenant that is killed again and again must not fill the disk
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
		if err != nil {
			return
		}
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && info.Size() < most {
			_, _ = file.WriteString(line + "\n")
		}
		_ = file.Close()
	})
}

// briefly starts write, unless too many are stalled, and waits for it no longer than patience.
func briefly(patience time.Duration, write func()) (started bool) {
	select {
	case tellers <- struct{}{}:
	default:
		return false
	}
	done := make(chan struct{})
	go func() {
		write()
		<-tellers
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(patience):
	}
	return true
}

// writeIfSafe writes only to a pipe or a pseudo-terminal that fd may write to.
// A file, a socket or another device may act on the rights of whoever writes.
func writeIfSafe(fd int, line string) {
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err != nil || flags&unix.O_ACCMODE != unix.O_WRONLY && flags&unix.O_ACCMODE != unix.O_RDWR {
		return
	}
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil {
		return
	}
	const ptsMajor = 136
	kind := stat.Mode & unix.S_IFMT
	if kind != unix.S_IFIFO && (kind != unix.S_IFCHR || unix.Major(stat.Rdev) != ptsMajor) {
		return
	}
	// Opened anew, as O_NONBLOCK on the copy would change it for the tenant too.
	out, err := unix.Open(fmt.Sprintf("/proc/self/fd/%d", fd), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	_, _ = unix.Write(out, []byte(line))
	_ = unix.Close(out)
}
