package proc

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// tellers bounds the threads that tenants can stall, with a stderr on a FUSE
// file system that never answers.
var tellers = make(chan struct{}, 16)

// Tell writes a line to the stderr of a process if that is safe, and gives up
// after patience. The text must fit a pipe's atomic write.
func (p *Process) Tell(line string, patience time.Duration) {
	select {
	case tellers <- struct{}{}:
	default:
		return
	}
	// A copy of the process's own descriptor: unlike a path, it cannot be swapped
	// after we have looked at it.
	fd, err := unix.PidfdGetfd(p.fd, unix.Stderr, 0)
	if err != nil {
		<-tellers
		return
	}
	done := make(chan struct{})
	go func() {
		writeIfSafe(fd, line+"\n")
		_ = unix.Close(fd)
		<-tellers
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(patience):
	}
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
