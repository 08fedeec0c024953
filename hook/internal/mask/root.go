package mask

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// root is a container's root folder.
type root struct {
	*os.File
	path   string            // on the host, with no link in it
	mounts []*mountinfo.Info // of the whole namespace, before we added any
}

func openRoot(dir string) (*root, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, err
	}
	file, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	resolved, err := os.Readlink(fdPath(file))
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &root{File: file, path: resolved, mounts: mounts}, nil
}

// place is where an open file really lies.
type place struct {
	path  string // in the container, with no link in it
	kind  fs.FileMode
	mount *mountinfo.Info
}

// pathOf gives the path by which the container reaches a file through no link.
func (r *root) pathOf(file *os.File) (string, error) {
	onHost, err := os.Readlink(fdPath(file))
	if err != nil {
		return "", err
	}
	// The kernel adds this to the mount of a file that has since been replaced.
	inside, ok := under(strings.TrimSuffix(onHost, " (deleted)"), r.path)
	if !ok {
		return "", errors.New("it has been moved out of the container")
	}
	return inside, nil
}

func (r *root) locate(file *os.File) (place, error) {
	inside, errPath := r.pathOf(file)
	info, errStat := file.Stat()
	fdinfo, errMount := os.ReadFile(fmt.Sprintf("/proc/self/fdinfo/%d", file.Fd()))
	if err := errors.Join(errPath, errStat, errMount); err != nil {
		return place{}, err
	}
	_, id, _ := strings.Cut(string(fdinfo), "\nmnt_id:\t")
	id, _, _ = strings.Cut(id, "\n")
	i := slices.IndexFunc(r.mounts, func(m *mountinfo.Info) bool { return strconv.Itoa(m.ID) == id })
	if i < 0 {
		return place{}, errors.New("it was mounted while the container was created; start the container again")
	}
	return place{path: inside, kind: info.Mode().Type(), mount: r.mounts[i]}, nil
}

// kernelFileSystems hold the kernel's settings and devices, wherever they are mounted.
var kernelFileSystems = strings.Fields(`proc sysfs devtmpfs devpts cgroup cgroup2 debugfs tracefs securityfs
	selinuxfs configfs efivarfs pstore bpf binfmt_misc fusectl mqueue nsfs`)

func inKernelFolder(file string) bool {
	return slices.ContainsFunc([]string{"/proc", "/sys", "/dev"}, func(dir string) bool { return isUnder(file, dir) })
}

// maskable says why nothing may be mounted over a place, if that is so.
func (p place) maskable() error {
	switch {
	case inKernelFolder(p.path) || slices.Contains(kernelFileSystems, p.mount.FSType):
		return fmt.Errorf("it leads to %q on %s, where nothing may be mounted; remove that link or volume", p.path, p.mount.FSType)
	case !p.kind.IsRegular():
		return fmt.Errorf("it leads to %q, which is not a plain file; remove it", p.path)
	case isUnder(p.path, layout.TenantDir):
		return fmt.Errorf("it leads into %s; take that off the loader's path", layout.TenantDir)
	case strings.Contains(p.mount.Optional, "shared:"):
		return errors.New("a mount there would spread to the host; mount that volume with private or slave propagation")
	}
	return nil
}

// under gives the path that a file would have if dir were the root.
func under(file, dir string) (string, bool) {
	rest, ok := strings.CutPrefix(file, strings.TrimSuffix(dir, "/"))
	return path.Join("/", rest), ok && (rest == "" || rest[0] == '/')
}

func isUnder(file, dir string) bool {
	_, ok := under(file, dir)
	return ok
}

func fdPath(file *os.File) string {
	return fmt.Sprintf("/proc/self/fd/%d", file.Fd())
}
