package server

import (
	"net"
	"os"
	"os/user"
	"slices"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

// group may take and change shares for its own processes.
const group = "gpu-shared"

// Anyone may connect, so these keep the daemon's descriptors for root and for
// the watchdog. Each running exec holds one connection.
const (
	maxPerUser      = 320
	maxUnprivileged = 2048
)

// peers is a listener that knows, from the kernel, who each connection is from.
type peers struct {
	*net.UnixListener

	mu    sync.Mutex
	open  map[int]int // by uid, for all but admins; guarded by mu
	total int         // guarded by mu
}

func newPeers(listener *net.UnixListener) *peers {
	return &peers{UnixListener: listener, open: map[int]int{}}
}

type peer struct {
	*net.UnixConn
	caller node.Caller
	leave  func()
}

func callerOf(conn net.Conn) node.Caller {
	if p, ok := conn.(*peer); ok {
		return p.caller
	}
	return node.Caller{}
}

func (p *peer) Close() error {
	p.leave()
	return p.UnixConn.Close()
}

func (l *peers) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		caller, err := identify(conn)
		if err == nil && l.count(caller, +1) {
			return &peer{conn, caller, sync.OnceFunc(func() { l.count(caller, -1) })}, nil
		}
		_ = conn.Close()
	}
}

// count adds to a caller's connections, unless that passes a limit.
func (l *peers) count(caller node.Caller, n int) bool {
	if caller.Admin {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open[caller.UID]+n > maxPerUser || l.total+n > maxUnprivileged {
		return false
	}
	l.total += n
	if l.open[caller.UID] += n; l.open[caller.UID] == 0 {
		delete(l.open, caller.UID)
	}
	return true
}

func identify(conn *net.UnixConn) (node.Caller, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return node.Caller{}, err
	}
	var cred *unix.Ucred
	var groups []uint32
	var credErr error
	err = raw.Control(func(fd uintptr) {
		cred, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		groups = peerGroups(fd)
	})
	if err != nil {
		return node.Caller{}, err
	}
	if credErr != nil {
		return node.Caller{}, credErr
	}

	caller := node.Caller{UID: int(cred.Uid), Admin: cred.Uid == 0 || int(cred.Uid) == os.Geteuid()}
	if !caller.Admin {
		caller.Member = inGroup(append(groups, cred.Gid))
	}
	// The peer may have connected, passed the socket on and ended, so that its
	// pid is another's by now. A member's share must not cover a stranger's processes.
	if p, err := proc.Open(int(cred.Pid)); err == nil {
		if caller.Admin || p.RunsAs(caller.UID) {
			caller.Process = p.ID
		}
		p.Close()
	}
	return caller, nil
}

func inGroup(gids []uint32) bool {
	g, err := user.LookupGroup(group)
	return err == nil && slices.ContainsFunc(gids, func(gid uint32) bool { return strconv.FormatUint(uint64(gid), 10) == g.Gid })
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
