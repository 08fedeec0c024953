package proc

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"sync"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

const (
	unifiedRoot = "/sys/fs/cgroup"
	hybridRoot  = "/sys/fs/cgroup/unified"
)

// Cgroup is one cgroup and all below it. Engines use a path again when they
// restart a container, so the inode tells one life from the next.
type Cgroup struct {
	Dir   string `json:"dir"`
	Inode uint64 `json:"inode"`
}

type hierarchy struct {
	controller string // as in /proc/PID/cgroup
	mount      string
	root       string // the cgroup that is mounted there
	err        error  // why it was not found
}

// hierarchyOf gives the hierarchy that has a controller. Under cgroup v2 there is only one.
func hierarchyOf(controller string) hierarchy {
	if cgroups.IsCgroup2UnifiedMode() {
		return hierarchy{mount: unifiedRoot, root: "/"}
	}
	mount, root, err := cgroups.FindCgroupMountpointAndRoot("", controller)
	return hierarchy{controller, mount, root, err}
}

// tracking gives the hierarchy by which we tell tenants apart. Under cgroup v1
// it is that of devices, which is what lets a container open a GPU at all.
var tracking = sync.OnceValue(func() hierarchy { return hierarchyOf("devices") })

func (h hierarchy) dirOf(pid int) (string, error) {
	if h.err != nil {
		return "", h.err
	}
	paths, err := cgroups.ParseCgroupFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", err
	}
	path, err := filepath.Rel(h.root, paths[h.controller])
	if err != nil || !filepath.IsLocal(path) {
		return "", fmt.Errorf("process %d is in no cgroup under %s; run the daemon in the host's cgroup namespace", pid, h.mount)
	}
	return filepath.Join(h.mount, path), nil
}

// CgroupDir gives the folder of the cgroup that a process is in.
func CgroupDir(pid int) (string, error) {
	return tracking().dirOf(pid)
}

// OwnCgroup gives the cgroup of a process that is alone in it, as a container's
// first process is when just created. Any other cgroup holds strangers.
func OwnCgroup(pid int) (Cgroup, error) {
	return tracking().own(pid)
}

// NamedCgroup gives the cgroup of a running container, which its runtime names after the container's id. So a
// process that has merely come to have the container's pid is never taken for it.
func NamedCgroup(pid int, id string) (Cgroup, error) {
	const shortestID = 32
	dir, err := CgroupDir(pid)
	for ; err == nil && dir != "/" && len(id) >= shortestID; dir = filepath.Dir(dir) {
		if strings.Contains(filepath.Base(dir), id) && !strings.Contains(filepath.Dir(dir), id) {
			var stat unix.Stat_t
			err := unix.Stat(dir, &stat)
			return Cgroup{dir, stat.Ino}, err
		}
	}
	return Cgroup{}, cmp.Or(err, fmt.Errorf("process %d is in no cgroup of container %.64q", pid, id))
}

// OwnUnifiedCgroup is OwnCgroup in the cgroup v2 hierarchy.
func OwnUnifiedCgroup(pid int) (Cgroup, error) {
	if cgroups.IsCgroup2UnifiedMode() {
		return OwnCgroup(pid)
	}
	return hierarchy{mount: hybridRoot, root: "/"}.own(pid)
}

func (h hierarchy) own(pid int) (Cgroup, error) {
	dir, err := h.dirOf(pid)
	if err != nil {
		return Cgroup{}, err
	}
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return Cgroup{}, fmt.Errorf("cgroup %s: %w", dir, err)
	}
	pids, err := cgroups.GetAllPids(dir)
	if err != nil {
		return Cgroup{}, err
	}
	if len(pids) != 1 || pids[0] != pid {
		return Cgroup{}, fmt.Errorf("cgroup %q holds other processes too; give the container a cgroup of its own", dir)
	}
	return Cgroup{dir, stat.Ino}, nil
}

// Exists is false once the cgroup was removed, even if another took its path.
func (c Cgroup) Exists() bool {
	var stat unix.Stat_t
	err := unix.Stat(c.Dir, &stat)
	return !errors.Is(err, fs.ErrNotExist) && (err != nil || stat.Ino == c.Inode)
}

// Covers reports whether a folder is this cgroup's, or lies below it.
func (c Cgroup) Covers(dir string) bool {
	return strings.HasPrefix(dir+"/", c.Dir+"/") && c.Exists()
}

// Empty reports whether the cgroup is known to hold no process.
func (c Cgroup) Empty() bool {
	pids, err := cgroups.GetAllPids(c.Dir)
	return !c.Exists() || err == nil && len(pids) == 0
}
