// Package mask makes every ordinary way to the driver's libraries in a container
// lead to ours, and refuses a container in which our files are not ours.
//
// Nothing under the container's root is trusted: a path there may be a link to
// anywhere, or have a volume on it. So each is resolved inside the root and used
// only through the descriptor, and whatever is mounted comes from the host.
package mask

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// Host says where the host keeps the files that the container must have.
type Host struct {
	// Libraries has the path of each of ours, by its name in layout.Libraries.
	Libraries map[string]string
	// Pages is the share's folder.
	Pages string
}

// DriverLibraries mounts our libraries over any others that the container's
// loader could find. It must run in the container's mount namespace, before the
// root changes.
func DriverLibraries(spec *specs.Spec, host Host) error {
	root, err := openRoot(spec.Root.Path)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := errors.Join(root.checkPages(host.Pages), root.checkLandings(spec.Mounts)); err != nil {
		return err
	}
	cache, err := root.readCache()
	if err != nil {
		return fmt.Errorf("reading the container's %s: %w; make it a plain file in the image", loaderCache, err)
	}
	dirs := slices.Concat(root.withHardwareDirs(searchPath(spec.Process)), root.compatDirs())
	for _, name := range layout.Libraries {
		if err := root.checkDriver(name, spec.Mounts); err != nil {
			return err
		}
		if err := root.maskLibrary(host.Libraries[name], candidates(name, cache, dirs, spec.Process)); err != nil {
			return err
		}
	}
	return nil
}

// library is one of ours.
type library struct {
	onHost *os.File
	// mounted is the runtime's mount of it in the container, which is known to be read-only.
	mounted *os.File
}

// maskLibrary mounts source, a file of the host's, over each of the candidates that exists.
func (r *root) maskLibrary(source string, candidates []candidate) error {
	soname := filepath.Base(source)
	mounted, err := r.openOurs(soname, source, true)
	if err != nil {
		return err
	}
	defer mounted.Close()
	onHost, err := os.OpenFile(source, unix.O_PATH, 0)
	if err != nil {
		return fmt.Errorf("%w; install gpu-shared again", err)
	}
	defer onHost.Close()

	inCache := false
	for _, c := range candidates {
		ours, err := r.maskFile(c, library{onHost, mounted})
		if err != nil {
			return fmt.Errorf("the container's %q is not our %s, and cannot be masked: %w", c.path, soname, err)
		}
		inCache = inCache || ours && c.why == whyCache && path.Base(c.path) == soname
	}
	if !inCache {
		return fmt.Errorf("the container's loader would not find our %s, so no cap would hold; mount nothing over %s, which NVIDIA's hook writes", soname, loaderCache)
	}
	return nil
}

// maskFile makes a path lead to our library, if it leads anywhere, and reports whether it now does.
func (r *root) maskFile(c candidate, ours library) (bool, error) {
	target, err := pathrs.OpenatInRoot(r.File, c.path)
	if err != nil {
		// What the hook cannot open as root, the loader will not either.
		if !errors.Is(err, fs.ErrNotExist) {
			logrus.Debugf("left %q alone, as it cannot be opened: %q", c.path, err)
		}
		return false, nil
	}
	defer target.Close()
	if ours.is(target) {
		logrus.Debugf("%q is our library already", c.path)
		return true, nil
	}
	if isNull(target) {
		logrus.Debugf("left %q alone, as it is /dev/null", c.path)
		return false, nil
	}
	at, err := r.locate(target)
	if err != nil {
		return false, err
	}
	if err := at.maskable(); err != nil {
		return false, err
	}
	if err := mountReadOnly(ours, target); err != nil {
		return false, err
	}
	logrus.Debugf("masked %q (the file %q) with %s, because %s", c.path, at.path, ours.onHost.Name(), c.why)

	// Another container may have changed a volume meanwhile.
	now, err := pathrs.OpenatInRoot(r.File, c.path)
	if err != nil {
		return false, err
	}
	defer now.Close()
	if !ours.is(now) {
		return false, errors.New("it changed while the container was created; start the container again")
	}
	return true, nil
}

// is allows for two files, since an upgrade may have replaced the host's after the runtime mounted it.
func (l library) is(file *os.File) bool {
	return isFile(file, fdPath(l.onHost)) || isFile(file, fdPath(l.mounted))
}

// mountReadOnly never makes a writable mount, not even for a moment: a volume's
// other users could move it away before it was made read-only.
func mountReadOnly(ours library, target *os.File) error {
	const restricted = unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	tree, err := unix.OpenTree(int(ours.onHost.Fd()), "", unix.AT_EMPTY_PATH|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		defer unix.Close(tree)
		err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: restricted, Propagation: unix.MS_PRIVATE})
	}
	if errors.Is(err, unix.ENOSYS) {
		// Before Linux 5.12 a new mount can only inherit its flags, here from one that openOurs has checked.
		return os.NewSyscallError("mount", unix.Mount(fdPath(ours.mounted), fdPath(target), "", unix.MS_BIND, ""))
	}
	if err == nil {
		err = unix.MoveMount(tree, "", int(target.Fd()), "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
	}
	return os.NewSyscallError("mount", err)
}

func isNull(file *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(file.Fd()), &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFCHR && stat.Rdev == unix.Mkdev(1, 3)
}
