package proc

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Deaths tells which of many processes have ended, at a cost that does not grow with the living.
type Deaths struct {
	epoll  int
	events [64]unix.EpollEvent
}

// NewDeaths gives one that follows no process yet.
func NewDeaths() (*Deaths, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	return &Deaths{epoll: epoll}, nil
}

// Open is the package's Open, and follows the process until it is closed.
func (d *Deaths) Open(pid int) (*Process, error) {
	p, err := Open(pid)
	if err != nil {
		return nil, err
	}
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLONESHOT, Fd: int32(pid)}
	if err := unix.EpollCtl(d.epoll, unix.EPOLL_CTL_ADD, p.fd, &event); err != nil {
		p.Close()
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	return p, nil
}

// Each calls ended once for each process that has ended since the last call.
// The pid may be that of one just closed, which a forked child of ours still held.
func (d *Deaths) Each(ended func(pid int)) {
	for {
		n, err := unix.EpollWait(d.epoll, d.events[:], 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		for _, event := range d.events[:max(n, 0)] {
			ended(int(event.Fd))
		}
		if n < len(d.events) {
			return
		}
	}
}

// Close leaves the processes open.
func (d *Deaths) Close() {
	_ = unix.Close(d.epoll)
}
