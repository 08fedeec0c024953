// Package proc names, examines and signals the host's processes in ways that a
// reused pid cannot fool.
package proc

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// ErrGone means that a process has ended.
var ErrGone = errors.New("the process has ended")

// ID names one process until the machine restarts.
type ID struct {
	PID int `json:"pid"`
	// Start is in clock ticks since boot.
	Start uint64 `json:"start"`
}

// Stat is what /proc says of a process at one moment.
type Stat struct {
	ID
	Parent  int
	Command string
	// Forked means that it has not called exec since its fork.
	Forked bool
}

// The flags of a thread, from linux/sched.h.
const pfExiting, pfForkNoExec = 0x4, 0x40

// ReadStat reads whichever process has the pid now.
func ReadStat(pid int) (Stat, error) {
	stat, err := read(pid, procfs.Proc.Stat)
	return Stat{ID: ID{stat.PID, stat.Starttime}, Parent: stat.PPID, Command: stat.Comm, Forked: stat.Flags&pfForkNoExec != 0}, err
}

// read parses one of a process's files in /proc.
func read[T any](pid int, parse func(procfs.Proc) (T, error)) (parsed T, err error) {
	p, err := procfs.NewProc(pid)
	if err == nil {
		parsed, err = parse(p)
	}
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		err = ErrGone
	}
	return parsed, err
}

// PIDs lists the processes that we can see.
func PIDs() []int {
	return numbered("/proc")
}

func numbered(dir string) []int {
	entries, _ := os.ReadDir(dir) // a folder that has gone lists nothing
	var numbers []int
	for _, entry := range entries {
		if n, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// Process is a hold on one process, by pidfd. What is read from /proc under its
// pid is about it if Alive is still true afterwards.
type Process struct {
	Stat
	fd int
}

// Open takes hold of the live process that has the pid now.
func Open(pid int) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	// EINVAL and ENOENT are for a pid that now names a thread, by kernel version.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, ErrGone
	}
	if err != nil {
		return nil, fmt.Errorf("pidfd_open(%d): %w", pid, err)
	}
	p := &Process{fd: fd}
	if p.Stat, err = ReadStat(pid); err == nil && !p.Alive() {
		err = ErrGone
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Open takes hold of this very process.
func (id ID) Open() (*Process, error) {
	p, err := Open(id.PID)
	if err == nil && p.ID != id {
		p.Close()
		return nil, ErrGone
	}
	return p, err
}

// Gone reports whether the process is known to have ended.
func (id ID) Gone() bool {
	p, err := id.Open()
	if err == nil {
		p.Close()
	}
	return errors.Is(err, ErrGone)
}

// Signal sends a signal to this very process, unless it has ended.
func (id ID) Signal(signal unix.Signal) {
	if p, err := id.Open(); err == nil {
		_ = p.Signal(signal) // it can only have ended by itself
		p.Close()
	}
}

// Close lets go of the process.
func (p *Process) Close() {
	_ = unix.Close(p.fd)
	p.fd = -1
}

// Alive is false once the process has ended, even if it is not yet reaped.
func (p *Process) Alive() bool {
	fds := []unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(fds, 0); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents == 0
		}
	}
}

// Exiting reports whether every thread of the process has begun to exit. The
// driver can take long over that, and reports the memory meanwhile.
func (p *Process) Exiting() bool {
	threads, _ := procfs.AllThreads(p.PID) // a process that has gone has none
	for _, thread := range threads {
		if stat, err := thread.Stat(); err == nil && stat.Flags&pfExiting == 0 {
			return !p.Alive()
		}
	}
	return true
}

// Signal sends a signal to this process, and never to another with its pid.
func (p *Process) Signal(signal unix.Signal) error {
	err := unix.PidfdSendSignal(p.fd, signal, nil, 0)
	if errors.Is(err, unix.ESRCH) {
		return ErrGone
	}
	return err
}

// Inner is a process's name for itself: its pid in its own pid namespace.
type Inner struct {
	PID       uint32
	Namespace uint64 // 0 if we may not look
}

// Inner gives the process's name for itself.
func (p *Process) Inner() Inner {
	inner := Inner{PID: uint32(p.PID), Namespace: namespace(strconv.Itoa(p.PID), "pid")}
	if status, _ := read(p.PID, procfs.Proc.NewStatus); len(status.NSpids) > 0 {
		inner.PID = uint32(status.NSpids[len(status.NSpids)-1])
	}
	return inner
}

// RunsAs reports whether the process has that effective uid.
func (p *Process) RunsAs(uid int) bool {
	own, known := p.UID()
	return known && own == uid
}

// UID gives the process's effective uid, unless it has ended.
func (p *Process) UID() (uid int, known bool) {
	status, err := read(p.PID, procfs.Proc.NewStatus)
	return int(status.UIDs[1]), err == nil && p.Alive()
}

// MountNamespace gives the inode of a process's, or 0 if we may not look.
func MountNamespace(pid int) uint64 {
	return namespace(strconv.Itoa(pid), "mnt")
}

func namespace(pid, kind string) uint64 {
	var stat unix.Stat_t
	if unix.Stat("/proc/"+pid+"/ns/"+kind, &stat) != nil {
		return 0
	}
	return stat.Ino
}

// OwnMounts gives the mount namespace of a rootless container's first process, if a user has made that for it.
func OwnMounts(pid, uid int) (uint64, error) {
	users, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", pid))
	if err != nil {
		return 0, err
	}
	defer users.Close()
	owner, err := unix.IoctlGetUint32(int(users.Fd()), unix.NS_GET_OWNER_UID)
	if err != nil || int(owner) != uid {
		return 0, fmt.Errorf("process %d is in no user namespace of uid %d; use an engine that runs as root, or rootless Podman", pid, uid)
	}
	stat, err := ReadStat(pid)
	mounts := MountNamespace(pid)
	if err != nil || mounts == 0 || mounts == MountNamespace(stat.Parent) || mounts == MountNamespace(os.Getpid()) {
		return 0, fmt.Errorf("process %d has no mount namespace of its own; give the container one", pid)
	}
	return mounts, nil
}

// CommandLine gives a process's arguments, or none if it has ended.
func CommandLine(pid int) []string {
	args, _ := read(pid, procfs.Proc.CmdLine)
	return args
}

// InHostNamespace reports whether our pids are the host's.
func InHostNamespace() bool {
	const procPIDInitIno = 0xEFFFFFFC // from linux/nsfs.h
	return namespace("self", "pid") == procPIDInitIno
}

// BootID changes when the machine restarts, and with it the meaning of every ID.
func BootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}
