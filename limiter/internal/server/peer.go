package server

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/user"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

// Anyone may connect, so these keep the daemon's descriptors for root and for
// the watchdog. Each running exec holds one connection.
const (
	maxPerUser = 320
	// Past this many from all users but root, only members of the group get in, up to as many again.
	maxUnprivileged = 2048
)

// peers is a listener that knows, from the kernel, who each connection is from.
type peers struct {
	*net.UnixListener
	journal *events.Journal
	group   *group

	mu    sync.Mutex
	open  map[int]int // by uid, for all but admins; guarded by mu
	total int         // guarded by mu
}

func newPeers(listener *net.UnixListener, journal *events.Journal, lookup func(string) (*user.Group, error)) *peers {
	return &peers{UnixListener: listener, journal: journal, group: &group{lookup: lookup}, open: map[int]int{}}
}

// peer is one connection. Whatever may be slow waits for its first Read, which runs
// in the connection's own goroutine.
type peer struct {
	*net.UnixConn
	listener *peers
	caller   node.Caller // but for Member
	gids     []uint32
	admitted func() bool
	leave    func()
}

func (l *peers) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		p := &peer{UnixConn: conn, listener: l}
		if err := p.readCredentials(); err != nil {
			_ = conn.Close()
			continue
		}
		own, total := l.count(p.caller, +1)
		p.admitted = sync.OnceValue(func() bool { return p.admit(own, total) })
		p.leave = sync.OnceFunc(func() { l.count(p.caller, -1) })
		return p, nil
	}
}

// count adds to a caller's connections, and gives their number and that of all. Admins are not counted.
func (l *peers) count(caller node.Caller, n int) (own, total int) {
	if caller.Admin {
		return 0, 0
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.total += n
	if l.open[caller.UID] += n; l.open[caller.UID] == 0 {
		delete(l.open, caller.UID)
	}
	return l.open[caller.UID], l.total
}

// admit answers a connection that is past a limit with the reason.
func (p *peer) admit(own, total int) bool {
	var why string
	switch {
	case own > maxPerUser:
		why = fmt.Sprintf("uid %d has %d connections to the daemon, which is the limit for one user; each running exec holds one, so wait for some to end",
			p.caller.UID, maxPerUser)
	case total <= maxUnprivileged:
		return true
	default:
		if caller, _ := p.identify(context.Background()); caller.Member && total <= 2*maxUnprivileged {
			return true
		}
		why = fmt.Sprintf("users other than root have reached the limit of %d connections to the daemon, or %d for members of the group gpu-shared; try again later",
			maxUnprivileged, 2*maxUnprivileged)
	}
	p.listener.journal.AddSeldom(why, client.Event{Kind: client.EventRefused, Message: why})
	answer := bytes.NewBufferString("HTTP/1.0 409 Conflict\r\nContent-Type: application/json\r\n\r\n")
	_ = json.NewEncoder(answer).Encode(client.Error{Code: client.CodeNoRoom, Message: why})
	_, _ = answer.WriteTo(p.UnixConn) // it fits the socket's buffer, so it never waits
	return false
}

func (p *peer) Read(buffer []byte) (int, error) {
	if !p.admitted() {
		return 0, io.EOF
	}
	return p.UnixConn.Read(buffer)
}

func (p *peer) Close() error {
	p.leave()
	return p.UnixConn.Close()
}

func (p *peer) identify(ctx context.Context) (caller node.Caller, err error) {
	if caller = p.caller; !caller.Admin {
		caller.Member, err = p.listener.group.has(ctx, p.gids)
	}
	return caller, err
}

func (p *peer) readCredentials() error {
	raw, err := p.SyscallConn()
	if err != nil {
		return err
	}
	var cred *unix.Ucred
	var credErr error
	err = raw.Control(func(fd uintptr) {
		cred, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		p.gids = peerGroups(fd)
	})
	if err := cmp.Or(err, credErr); err != nil {
		return err
	}
	p.gids = append(p.gids, cred.Gid)
	p.caller = node.Caller{UID: int(cred.Uid), Admin: cred.Uid == 0 || int(cred.Uid) == os.Geteuid()}
	// The peer may have connected, passed the socket on and ended, so that its
	// pid is another's by now. A member's share must not cover a stranger's processes.
	if process, err := proc.Open(int(cred.Pid)); err == nil {
		if p.caller.Admin || process.RunsAs(p.caller.UID) {
			p.caller.Process = process.ID
		}
		process.Close()
	}
	return nil
}

// peerGroups gives the groups that the peer had when it connected. x/sys has no call for it.
func peerGroups(fd uintptr) []uint32 {
	for _, room := range []int{64, 65536} { // the usual, and the kernel's most
		groups := make([]uint32, room)
		size := uint32(4 * room)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno == 0 {
			return groups[:size/4]
		}
	}
	return nil
}
