package tenant

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// An exec's processes are its descendants. If it is killed they get another parent,
// so each also carries its share's mark, as its soft RLIMIT_LOCKS. Linux has not
// enforced that limit since 2.4. Unlike a variable or a descriptor, it survives
// `env -i` and closing every file. Unlike a cgroup it needs no root, and takes the
// process out of no batch job or systemd unit.

// markOf is unique among a node's shares, and tells nothing of the folder's name.
func markOf(s *share.Share) uint64 {
	return uint64(s.Created.UnixNano())
}

// isMark tells a time in nanoseconds, from 2006 on, from a limit that someone has set.
func isMark(limit uint64) bool {
	return limit >= 1<<60 && limit < 1<<63-1
}

// Mark makes a process, and all that it will start, known as a share's tenant.
func Mark(pid int, s *share.Share) error {
	var limit unix.Rlimit
	if err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit); err != nil {
		return err
	}
	limit.Cur = markOf(s)
	return unix.Prlimit(pid, unix.RLIMIT_LOCKS, &limit, nil)
}

// Marked reports whether this process runs under an exec.
func Marked() bool {
	return isMark(readMark(os.Getpid()))
}

// readMark goes through /proc, because prlimit(2) on another user's process takes CAP_SYS_RESOURCE.
func readMark(pid int) uint64 {
	limits, _ := os.ReadFile(fmt.Sprintf("/proc/%d/limits", pid))
	_, rest, _ := strings.Cut(string(limits), "\nMax file locks")
	soft, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	mark, _ := strconv.ParseUint(soft, 10, 64) // "unlimited" is no mark
	return mark
}

// underExec gives the exec's share that a process is in, or nil.
func (s *Set) underExec(pid int) *Tenant {
	if len(s.byExec) == 0 {
		return nil
	}
	if exec, found := proc.Ancestor(pid, func(id proc.ID) bool { return s.byExec[id] != nil }); found {
		return s.byExec[exec]
	}
	mark := readMark(pid)
	for _, t := range s.byExec {
		if mark == markOf(&t.Share) {
			if _, ours := t.orphan(pid); ours {
				return t
			}
		}
	}
	return nil
}

// orphan reports whether a live process that has the tenant's mark may be believed.
// Anyone can copy a mark, and a stranger must not get the tenant killed by it.
func (t *Tenant) orphan(pid int) (proc.ID, bool) {
	p, err := proc.Open(pid)
	if err != nil {
		return proc.ID{}, false
	}
	defer p.Close()
	// Root's command may have changed its user. It is then still in the mount namespace
	// that exec made, and only root can make one without a new user namespace.
	return p.ID, p.RunsAs(t.UID) || p.RunsAs(0) ||
		t.UID == 0 && t.Caller.Gone() && !inOurNamespace(pid, "mnt") && inOurNamespace(pid, "user")
}

func inOurNamespace(pid int, kind string) bool {
	ours, _ := os.Readlink("/proc/self/ns/" + kind)
	theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
	return ours == theirs
}

// findOrphan gives one of the processes that a killed exec has left, if there is any.
func (t *Tenant) findOrphan() (proc.ID, bool) {
	// A process may fork and end while we look, so we look again at those that are new.
	const rounds = 8
	seen := map[int]bool{}
	for round, before := 0, -1; round < rounds && len(seen) > before; round++ {
		before = len(seen)
		for _, pid := range proc.PIDs() {
			if !seen[pid] && readMark(pid) == markOf(&t.Share) {
				if id, ours := t.orphan(pid); ours {
					return id, true
				}
			}
			seen[pid] = true
		}
	}
	return proc.ID{}, false
}
