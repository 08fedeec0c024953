package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"

	// cgroupVariable carries the name of the sandbox's cgroups to its init.
	cgroupVariable = "LAB_CGROUP_NAME"
)

// cgroup is the sandbox's cgroup in one hierarchy. Inside, it is that hierarchy's root.
type cgroup struct {
	dir         string // outside
	point       string // where the hierarchy is mounted inside
	controllers string // empty for v2
}

type cgroups []cgroup

// findCgroups plans a cgroup of that name in each of the machine's hierarchies. With
// LAB_CGROUPS=v2, a machine that has both versions shows the sandbox only the second.
func findCgroups(name string) (cgroups, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var groups cgroups
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controllers, path := fields[1], fields[2]
		i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool {
			if controllers == "" {
				return m.FSType == "cgroup2"
			}
			return strings.Contains(m.VFSOptions+",", ","+controllers+",")
		})
		if i < 0 {
			continue
		}
		m := mounts[i]
		// In v1 the sandbox stays under its caller's limits. In v2 a cgroup that holds a
		// process cannot hand controllers down, so the sandbox goes at the top.
		if controllers == "" {
			path = m.Root
		}
		group := cgroup{filepath.Join(m.Mountpoint, strings.TrimPrefix(path, m.Root), name), m.Mountpoint, controllers}
		if controllers == "" && os.Getenv("LAB_CGROUPS") == "v2" {
			group.point = cgroupRoot
			return cgroups{group}, nil
		}
		groups = append(groups, group)
	}
	return groups, nil
}

func joinCgroup(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

// enter makes the cgroups, and makes them the roots of a new namespace for the calling thread.
func (groups cgroups) enter() error {
	for _, group := range groups {
		if err := os.Mkdir(group.dir, 0o755); err != nil {
			return err
		}
		if group.controllers == "cpuset" {
			// A new v1 cpuset is empty, and takes no process.
			for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
				set, err := os.ReadFile(filepath.Join(group.dir, "..", file))
				if err := errors.Join(err, os.WriteFile(filepath.Join(group.dir, file), set, 0)); err != nil {
					return err
				}
			}
		}
		if err := joinCgroup(group.dir); err != nil {
			return err
		}
	}
	return unix.Unshare(unix.CLONE_NEWCGROUP)
}

// mount mounts the hierarchies as the new namespace sees them.
func (groups cgroups) mount() error {
	if len(groups) == 1 && groups[0].point == cgroupRoot {
		// The root must hold no process, so that engines can hand its controllers down.
		leaf := filepath.Join(cgroupRoot, "init")
		if err := mount("cgroup2", cgroupRoot, ""); err != nil {
			return err
		}
		return errors.Join(os.Mkdir(leaf, 0o755), joinCgroup(leaf))
	}
	err := mount("tmpfs", cgroupRoot, "mode=755")
	for _, group := range groups {
		kind := "cgroup"
		if group.controllers == "" {
			kind = "cgroup2"
		}
		err = errors.Join(err, mount(kind, group.point, group.controllers))
	}
	return err
}

// remove removes the cgroups and all below them, once the kernel has let their processes go.
func (groups cgroups) remove() error {
	var dirs []string
	for _, group := range groups {
		// A cgroup is missing if the sandbox failed before making it.
		_ = filepath.WalkDir(group.dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	deadline := time.Now().Add(Patience)
	for _, dir := range slices.Backward(dirs) {
		for err := unix.Rmdir(dir); err != nil; err = unix.Rmdir(dir) {
			if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
				return fmt.Errorf("removing %s: %w", dir, err)
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nil
}
