package simgpu

// #include "state.h"
import "C"

import (
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// An export is memory from cuMemCreate that other processes may refer to. Every reference, be it a
// descriptor in flight or an imported handle, is a copy of a pipe's writing end, so the kernel
// counts them. The memory stays charged to its creator until the last one closes.
type export struct {
	account *account
	pipe    *os.File // the reading end
	fd      int32
	units   uint64
	kept    [3]uint64 // offset in the backing file, size, and a word for the library
}

func (n *Node) export(a *account, w words) answer {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return refuse(C.REFUSED_RESOURCES)
	}
	e := &export{
		account: a, pipe: os.NewFile(uintptr(fds[0]), "export"), fd: int32(fds[0]),
		units: w[0], kept: [3]uint64(w[1:]),
	}
	var info unix.Stat_t
	_ = unix.Fstat(fds[0], &info) // cannot fail on an open pipe
	n.exports[info.Ino] = e
	a.exported += e.units
	n.workers.Go(func() {
		_, _ = io.Copy(io.Discard, e.pipe)
		n.locked(n.settleExports)
	})
	return answer{file: os.NewFile(uintptr(fds[1]), "export")}
}

func (n *Node) lookUpExport(inode uint64) answer {
	e := n.exports[inode]
	if e == nil {
		return refuse(C.REFUSED_NOT_FOUND)
	}
	return answer{words: words{uint64(e.account.card.index), e.kept[0], e.kept[1], e.kept[2]}}
}

func (n *Node) settleExports() {
	var polls []unix.PollFd
	var inodes []uint64
	for inode, e := range n.exports {
		polls, inodes = append(polls, unix.PollFd{Fd: e.fd}), append(inodes, inode)
	}
	for _, i := range hungUp(polls) {
		e := n.exports[inodes[i]]
		delete(n.exports, inodes[i])
		_ = e.pipe.Close()
		n.discard(e.kept[0], e.kept[1])
		if e.units > 0 { // host memory has none, and its account may be gone
			e.account.exported -= e.units
			e.account.resize(func(held, slack uint64) (uint64, uint64) { return held - e.units, slack })
			n.closeIfEmpty(e.account)
		}
	}
}
