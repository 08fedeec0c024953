package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Forks gives the children that a process has forked and that have not called
// exec, and theirs in turn. It finds none on a kernel without CONFIG_PROC_CHILDREN.
func Forks(pid int) []ID {
	const most = 4096
	var forks []ID
	for next := 0; len(forks) < most; next++ {
		for _, tid := range numbered(fmt.Sprintf("/proc/%d/task", pid)) {
			children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/children", pid, tid))
			for word := range strings.FieldsSeq(string(children)) {
				child, _ := strconv.Atoi(word)
				if stat, err := ReadStat(child); err == nil && stat.Forked && stat.Parent == pid {
					forks = append(forks, stat.ID)
				}
			}
		}
		if next == len(forks) {
			break
		}
		pid = forks[next].PID
	}
	return forks
}

// MayHoldDriver reports whether the process has one of NVIDIA's device nodes
// open. It is true also where we may not look.
func (p *Process) MayHoldDriver() bool {
	dir := fmt.Sprintf("/proc/%d/fd", p.PID)
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		// By name, because a stat would wait for whatever file system the descriptor is on.
		var path string
		path, err = os.Readlink(filepath.Join(dir, entry.Name()))
		if errors.Is(err, fs.ErrPermission) || strings.Contains(path, "/dev/nvidia") {
			return true
		}
	}
	return errors.Is(err, fs.ErrPermission)
}
