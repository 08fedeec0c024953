package simgpu

// #include "state.h"
import "C"

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A limit is the driver's bound on a cgroup and all below it. Limits are kept by inode, which the
// kernel never gives to another cgroup, so they go with the cgroup.
type limit struct{ soft, hard uint64 }

var unifiedMount = sync.OnceValue(func() string {
	var fs unix.Statfs_t
	if unix.Statfs("/sys/fs/cgroup", &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC {
		return "/sys/fs/cgroup"
	}
	return "/sys/fs/cgroup/unified"
})

// cgroupsOf returns the inodes of a process's v2 cgroup and of its ancestors.
func cgroupsOf(pid int) (inodes []uint64) {
	table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid)) // a process that has gone is in none
	for line := range strings.Lines(string(table)) {
		path, ok := strings.CutPrefix(strings.TrimSuffix(line, "\n"), "0::")
		for ; ok; path, ok = filepath.Dir(path), path != "/" {
			var info unix.Stat_t
			if unix.Stat(unifiedMount()+path, &info) == nil {
				inodes = append(inodes, info.Ino)
			}
		}
	}
	return inodes
}

// usedBy is what a cgroup holds. An account stays with the cgroup in which it was first seen.
func (c *card) usedBy(cgroup uint64) (bytes uint64) {
	for a := range c.eachAccount {
		if a.cgroups == nil {
			a.cgroups = cgroupsOf(a.process.pid)
		}
		if slices.Contains(a.cgroups, cgroup) {
			a.dropSlack() // so that whatever it takes next is asked for
			bytes += a.held()
		}
	}
	return bytes
}

func (c *card) roomUnderLimits(pid int) uint64 {
	room := uint64(math.MaxUint64)
	if len(c.limits) == 0 {
		return room
	}
	for _, cgroup := range cgroupsOf(pid) {
		if l, ok := c.limits[cgroup]; ok {
			room = min(room, l.hard-min(l.hard, c.usedBy(cgroup)))
		}
	}
	return room
}

func (c *card) setLimit(cgroup uint64, l limit) answer {
	total := c.total * MiB
	switch {
	case l.soft > l.hard || l.soft > total || (l.hard > total && l.hard != math.MaxUint64):
		return refuse(C.REFUSED_ARGUMENT)
	case l == limit{hard: math.MaxUint64}:
		delete(c.limits, cgroup)
	default:
		c.limits[cgroup] = l
		c.dropSlack()
	}
	return answer{}
}

func (c *card) getLimit(cgroup uint64) answer {
	l, ok := c.limits[cgroup]
	if !ok {
		return refuse(C.REFUSED_NOT_FOUND)
	}
	return answer{words: words{l.soft, l.hard, c.usedBy(cgroup)}}
}
