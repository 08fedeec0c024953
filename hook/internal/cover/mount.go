package cover

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// coverFile makes a path in the container lead to ours, if it leads to a file at all.
func coverFile(root *os.File, name string, ours *os.File) (exists bool, err error) {
	target, err := pathrs.OpenatInRoot(root, name)
	if err != nil {
		return false, nil // what we cannot open, nor can the loader
	}
	defer target.Close()
	have, errHave := target.Stat()
	want, errWant := ours.Stat()
	if err := errors.Join(errHave, errWant); err != nil || !have.Mode().IsRegular() {
		return false, err
	}
	if !os.SameFile(have, want) {
		if err := mountOver(target, ours); err != nil {
			return false, fmt.Errorf("the container's %q would go around its cap, and cannot be covered: %w", name, err)
		}
	}
	return true, nil
}

func mountOver(target, ours *os.File) error {
	targetPath, errTarget := os.Readlink(fdPath(target))
	oursPath, errOurs := os.Readlink(fdPath(ours))
	if err := errors.Join(errTarget, errOurs); err != nil {
		return err
	}
	if strings.HasPrefix(targetPath, path.Dir(oursPath)+"/") {
		return fmt.Errorf("it leads into %s; take that off the loader's path", layout.TenantDir)
	}
	shared, err := onSharedMount(target)
	if err != nil {
		return err
	}
	if shared {
		return errors.New("a mount there would spread to the host; mount that volume with private or slave propagation")
	}
	// The new mount is read-only, as its source is.
	return unix.Mount(fdPath(ours), fdPath(target), "", unix.MS_BIND, "")
}

func fdPath(file *os.File) string {
	return fmt.Sprintf("/proc/self/fd/%d", file.Fd())
}

func onSharedMount(file *os.File) (bool, error) {
	info, err := os.ReadFile(fmt.Sprintf("/proc/self/fdinfo/%d", file.Fd()))
	if err != nil {
		return false, err
	}
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		mine := strings.Contains(string(info), "\nmnt_id:\t"+strconv.Itoa(m.ID)+"\n")
		return !mine, mine
	})
	if err != nil {
		return false, err
	}
	if len(mounts) == 0 {
		return false, errors.New("its mount is not in /proc/self/mountinfo")
	}
	return strings.Contains(mounts[0].Optional, "shared:"), nil
}
