package inject

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// execDir is where a command finds its share after MaskDriver. The exec build of the
// intercept library is linked against this path.
const execDir = "/run/gpu-shared-exec"

// ErrNoNamespace means that this process may not mount.
var ErrNoNamespace = errors.New("no mount namespace can be made")

// MaskDriver moves the calling thread, which must never run anything else, to a mount namespace
// in which our libraries lie over the driver's. A program then gets them by whatever path it
// opens. dir is a folder that Exec has filled, and the folder to use in its place is given back.
func MaskDriver(install layout.Install, s *share.Share, dir string) (string, error) {
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
	}
	if err == nil {
		err = os.MkdirAll(execDir, 0o755)
	}
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrNoNamespace, err)
	}
	if err := maskDriver(install, s, dir); err != nil {
		return "", fmt.Errorf("putting the intercept library in the driver's place: %w", err)
	}
	return execDir, nil
}

func maskDriver(install layout.Install, s *share.Share, dir string) error {
	if err := unix.Mount("gpu-shared", execDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "size=64k,mode=755"); err != nil {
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
		for _, file := range append(compat, theirs) {
			if err := mountFile(ours, file, unix.MS_RDONLY); err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
	}
	return nil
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
