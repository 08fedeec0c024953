package pages

import (
	"encoding/binary"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// Notifier is a sleep that ends when a tenant starts work, if SetNotify asked that tenant to
// tell. Its library touches the usage page, and inotify passes that on. So no tenant ever
// writes memory that another reads. Only Interrupt may be called from another goroutine.
//
// It is an aid to polling: where the kernel refuses a descriptor or a watch, it only sleeps.
type Notifier struct {
	event, inotify int // -1 if there is none
	buffer         [4096]byte
}

// Watch names a usage page to a Notifier. 0 is none.
type Watch int32

// NewNotifier gives one that watches nothing yet.
func NewNotifier() *Notifier {
	event, _ := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return &Notifier{event: event, inotify: -1}
}

// Watch adds a tenant's page.
func (n *Notifier) Watch(p *Pages) (Watch, error) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.usage == nil {
		return 0, nil
	}
	var err error
	if n.inotify < 0 {
		if n.inotify, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err != nil {
			return 0, fmt.Errorf("%w (raise fs.inotify.max_user_instances)", err)
		}
	}
	watch, err := unix.InotifyAddWatch(n.inotify, fmt.Sprint("/proc/self/fd/", p.usage.Fd()), unix.IN_ATTRIB)
	if err != nil {
		return 0, fmt.Errorf("%w (raise fs.inotify.max_user_watches)", err)
	}
	return Watch(watch), nil
}

// Forget undoes Watch.
func (n *Notifier) Forget(w Watch) {
	if w != 0 {
		_, _ = unix.InotifyRmWatch(n.inotify, uint32(w)) // a page that is gone has taken its watch along
	}
}

// Sleep returns after d, or sooner with the pages that were touched. Unlike Go's
// own timers, it can last less than a millisecond.
func (n *Notifier) Sleep(d time.Duration) (touched []Watch) {
	fds := []unix.PollFd{{Fd: int32(n.event), Events: unix.POLLIN}, {Fd: int32(n.inotify), Events: unix.POLLIN}}
	timeout := unix.NsecToTimespec(int64(d))
	_, _ = unix.Ppoll(fds, &timeout, nil) // a signal only ends it early
	if fds[0].Revents != 0 {
		_, _ = unix.Read(n.event, n.buffer[:8])
	}
	if fds[1].Revents != 0 {
		// The events of a file carry no name, so all have one size.
		size, _ := unix.Read(n.inotify, n.buffer[:])
		for at := 0; at+unix.SizeofInotifyEvent <= size; at += unix.SizeofInotifyEvent {
			touched = append(touched, Watch(binary.NativeEndian.Uint32(n.buffer[at:])))
		}
	}
	return touched
}

// Interrupt ends the current Sleep, or the next.
func (n *Notifier) Interrupt() {
	_, _ = unix.Write(n.event, binary.NativeEndian.AppendUint64(nil, 1))
}
