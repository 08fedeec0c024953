package inject

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// execDir is where a command finds its share after MaskDriver. The exec build of the
// intercept library is linked against this path.
const execDir = "/run/gpu-shared-exec"

// Masked reports whether MaskDriver has been at work in this mount namespace.
func Masked() bool {
	return IsExecDir(execDir)
}

// Unmasked gives the path at which this process finds NVIDIA's own libcuda, whose usual one is path.
func Unmasked(path string) string {
	if Masked() {
		return filepath.Join(execDir, driverDir, layout.Libraries[0])
	}
	return path
}

// NewNamespace moves the calling thread, which must never run anything else, to a mount namespace in which the driver is not masked.
func NewNamespace() error {
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
	}
	if err == nil {
		err = os.MkdirAll(execDir, 0o755)
	}
	if err == nil && Masked() {
		err = unmask()
	}
	return err
}

// unmask undoes an outer exec's maskDriver.
func unmask() error {
	mounts, err := mountinfo.GetMounts(nil)
	for _, m := range slices.Backward(mounts) {
		variant := filepath.Base(filepath.Dir(m.Root))
		if ours := variant == "exec" || variant == "exec-parking"; ours && slices.Contains(layout.Libraries, strings.TrimSuffix(filepath.Base(m.Root), ".1")) {
			err = errors.Join(err, unix.Unmount(m.Mountpoint, unix.MNT_DETACH))
		}
	}
	return errors.Join(err, unix.Unmount(execDir, unix.MNT_DETACH))
}

// MaskDriver lays our libraries over the driver's, after NewNamespace. A program then gets them by whatever
// path it opens. dir is a folder that Exec has filled, and the folder to use in its place is given back.
func MaskDriver(install layout.Install, s *share.Share, dir string) (string, error) {
	if err := maskDriver(install, s, dir); err != nil {
		return "", fmt.Errorf("putting the intercept library in the driver's place: %w", err)
	}
	return execDir, nil
}

func maskDriver(install layout.Install, s *share.Share, dir string) error {
	if err := unix.Mount("gpu-shared", execDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "size=256k,mode=755"); err != nil {
		return fmt.Errorf("mounting a tmpfs on %s: %w", execDir, err)
	}
	if err := errors.Join(
		os.Mkdir(filepath.Join(execDir, driverDir), 0o700),
		os.Chmod(filepath.Join(execDir, driverDir), 0o755),
		// The command may change its user. As in a container, the mount is then the only way to the page.
		os.Chmod(dir, 0o700),
		os.Chmod(filepath.Join(dir, pages.UsageFile), 0o666),
		show(filepath.Join(dir, pages.UsageFile), pages.UsageFile, 0),
		show(filepath.Join(dir, pages.LimitsFile), pages.LimitsFile, unix.MS_RDONLY),
	); err != nil {
		return err
	}
	for _, name := range layout.Libraries {
		ours, err := library(install, "exec", name, s)
		if err != nil {
			return err
		}
		theirs := filepath.Join(dir, driverDir, name)
		if err := errors.Join(
			show(theirs, filepath.Join(driverDir, name), unix.MS_RDONLY),
			show(ours, name+".1", unix.MS_RDONLY),
			os.Symlink(name+".1", filepath.Join(execDir, name)),
		); err != nil {
			return err
		}
		compat, _ := filepath.Glob("/usr/local/cuda*/compat/" + name + ".1") // the pattern is valid
		// The library of `setup host` would stand before ours, and each allocation would be charged twice.
		for _, file := range append(compat, theirs, install.Library("system", name, false), install.Library("system/glibc-hwcaps/copied", name, false)) {
			if err := mountFile(ours, file, unix.MS_RDONLY); err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
	}
	return addVulkan(install, execDir, func(file, path string) error { return show(file, filepath.Base(path), unix.MS_RDONLY) })
}

// show mounts a file in execDir.
func show(file, name string, flags uintptr) error {
	target := filepath.Join(execDir, name)
	if err := os.WriteFile(target, nil, 0o600); err != nil {
		return err
	}
	return mountFile(file, target, flags)
}

func mountFile(file, target string, flags uintptr) error {
	err := unix.Mount(file, target, "", unix.MS_BIND, "")
	if err == nil && flags != 0 {
		err = unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV|flags, "")
	}
	if err != nil {
		return fmt.Errorf("mounting %s on %s: %w", file, target, err)
	}
	return nil
}
