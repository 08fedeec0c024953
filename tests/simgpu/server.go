package simgpu

// #include "state.h"
import "C"

import (
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A process is the other end of a connection. Once enrolled, it is dead when that closes, which
// is how a real driver learns of an exit, a kill or an exec.
type process struct {
	conn     *net.UnixConn
	fd       int32 // of conn; valid while the process is in Node.peers
	pid      int
	uid      uint32
	serial   uint64
	accounts map[int]*account // by card
	dead     bool
}

type words = [4]uint64

// An answer with a file hands it over: the server's copy is closed once it is sent.
type answer struct {
	refusal uint32
	words   words
	file    *os.File
}

func refuse(why uint32) answer { return answer{refusal: why} }

func (n *Node) accept() {
	for {
		conn, err := n.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, until some process ends
			time.Sleep(10 * time.Millisecond)
			continue
		}
		n.workers.Go(func() {
			n.serve(conn)
			_ = conn.Close()
		})
	}
}

func identify(conn *net.UnixConn) (*process, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	p := &process{conn: conn, accounts: map[int]*account{}}
	var peer *unix.Ucred
	if failed := raw.Control(func(fd uintptr) {
		p.fd = int32(fd)
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); failed != nil || err != nil {
		return nil, errors.Join(failed, err)
	}
	p.pid, p.uid = int(peer.Pid), peer.Uid
	return p, nil
}

func (n *Node) serve(conn *net.UnixConn) {
	p, err := identify(conn)
	if err != nil {
		return
	}
	open := false
	n.locked(func() { n.peers[p], open = true, true })
	for open {
		open = n.answerOne(p)
	}
	n.locked(func() {
		delete(n.peers, p)
		n.bury(p)
	})
}

func (n *Node) answerOne(p *process) bool {
	var message C.struct_message
	if size, err := p.conn.Read(bytesOf(&message)); err != nil || size != C.sizeof_struct_message {
		return false
	}
	var asked words
	for i, word := range message.words {
		asked[i] = uint64(word)
	}
	if message.verb == C.ASK_CREATE_INSTANCE || message.verb == C.ASK_DESTROY_INSTANCE {
		n.delayMIG(int(message.card))
	}
	a := refuse(C.REFUSED_NO_DRIVER)
	n.locked(func() {
		if int(message.card) < len(n.cards) && !p.dead {
			a = n.dispatch(p, uint32(message.verb), n.cards[message.card], asked)
		}
	})

	var rights []byte
	if message.verb == C.ASK_FILES {
		rights = unix.UnixRights(int(n.stateFile.Fd()), int(n.backing.Fd()))
	} else if a.file != nil {
		defer func() { _ = a.file.Close() }()
		rights = unix.UnixRights(int(a.file.Fd()))
	}
	message.verb = C.uint32_t(a.refusal)
	for i, word := range a.words {
		message.words[i] = C.uint64_t(word)
	}
	_, _, err := p.conn.WriteMsgUnix(bytesOf(&message), rights, nil)
	return err == nil
}

func (n *Node) dispatch(p *process, verb uint32, c *card, w words) answer {
	switch verb {
	case C.ASK_FILES:
		return answer{}
	case C.ASK_ENROL:
		n.serial++
		p.serial = n.serial
		return answer{words: words{p.serial}}
	case C.ASK_ACCOUNT:
		if !c.admits() {
			return refuse(C.REFUSED_IN_USE)
		}
		a, why := c.openAccount(p, int(w[0]), int(w[1]), List(w[2]))
		if a == nil {
			return refuse(why)
		}
		return answer{words: words{uint64(a.index)}}
	case C.ASK_ROOM:
		return answer{words: words{c.roomUnderLimits(p.pid)}}
	case C.ASK_IMPORT:
		return n.lookUpExport(w[0])
	case C.ASK_SETTLE:
		n.settleExports()
		return answer{}
	case C.ASK_ADVANCE:
		for _, each := range n.cards {
			n.advance(each)
		}
		return answer{}
	case C.ASK_GET_LIMIT:
		return c.getLimit(w[0])
	case C.ASK_GROW, C.ASK_EXPORT, C.ASK_OPEN_LANE, C.ASK_CLOSE_LANE:
		if a := p.accounts[c.index]; a != nil {
			return n.dispatchAccount(a, verb, w)
		}
		return refuse(C.REFUSED_ARGUMENT)
	}
	// Whoever runs the simulator counts as root on it.
	if p.uid != 0 && int(p.uid) != os.Geteuid() {
		return refuse(C.REFUSED_PERMISSION)
	}
	return n.dispatchPrivileged(c, verb, w)
}

func (n *Node) dispatchAccount(a *account, verb uint32, w words) answer {
	switch verb {
	case C.ASK_GROW:
		if a.card.shared.recovery_action != 0 {
			return refuse(C.REFUSED_RESET_REQUIRED)
		}
		if !n.grow(a, w[0]) {
			return refuse(C.REFUSED_MEMORY)
		}
		return answer{}
	case C.ASK_EXPORT:
		return n.export(a, w)
	case C.ASK_OPEN_LANE:
		return n.openLane(a)
	default:
		n.closeLane(a, uint32(w[0]))
		return answer{}
	}
}

func (n *Node) dispatchPrivileged(c *card, verb uint32, w words) answer {
	if verb == C.ASK_SET_LIMIT {
		return c.setLimit(w[0], limit{soft: w[1], hard: w[2]})
	}
	n.settle()
	switch verb {
	case C.ASK_MIG_MODE:
		return c.setMIGMode(w[0] != 0)
	case C.ASK_CREATE_INSTANCE:
		return n.createInstance(c, w[0], int(w[1]))
	case C.ASK_DESTROY_INSTANCE:
		return c.destroyInstance(w[0])
	case C.ASK_CREATE_PART:
		return n.createPart(c, w[0], uint32(w[1]), uint32(w[2]), uint32(w[3]))
	case C.ASK_DESTROY_PART:
		return c.destroyPart(w[0], w[1])
	}
	return refuse(C.REFUSED_UNSUPPORTED)
}

// settle takes in every death and every closed export now, ahead of the goroutines that wait for
// them, so that whoever has seen a process end finds that the node has too.
func (n *Node) settle() {
	var polls []unix.PollFd
	var polled []*process
	for p := range n.peers {
		if len(p.accounts) > 0 && !p.dead {
			polls, polled = append(polls, unix.PollFd{Fd: p.fd}), append(polled, p)
		}
	}
	for _, i := range hungUp(polls) {
		n.bury(polled[i])
	}
	n.settleExports()
}

// hungUp returns the indexes of the descriptors whose other end has closed.
func hungUp(polls []unix.PollFd) (indexes []int) {
	for {
		if _, err := unix.Poll(polls, 0); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	for i, poll := range polls {
		if poll.Revents&unix.POLLHUP != 0 {
			indexes = append(indexes, i)
		}
	}
	return indexes
}
