package mask

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// This file checks what the runtime has mounted for us. It followed the image's
// links as it did so, and may have put a volume on top.

func (r *root) checkPages(dir string) error {
	for _, page := range []string{"limits", "usage"} {
		file, err := r.openOurs(page, filepath.Join(dir, page), page == "limits")
		if err != nil {
			return err
		}
		_ = file.Close()
	}
	return nil
}

// checkDriver checks the real library that ours is linked against. Only the spec says which file that is.
func (r *root) checkDriver(name string, mounts []specs.Mount) error {
	name = path.Join("driver", name)
	inside := path.Join(layout.TenantDir, name)
	mounts = slices.DeleteFunc(slices.Clone(mounts), func(m specs.Mount) bool { return path.Join("/", m.Destination) != inside })
	if len(mounts) != 1 {
		return notOurs(inside, fmt.Errorf("the spec has %d mounts there", len(mounts)))
	}
	file, err := r.openOurs(name, mounts[0].Source, true)
	if err != nil {
		return err
	}
	return file.Close()
}

// openOurs opens a file in the container's TenantDir, if it is a mount of the host's file source.
func (r *root) openOurs(name, source string, readOnly bool) (*os.File, error) {
	inside := path.Join(layout.TenantDir, name)
	file, err := pathrs.OpenatInRoot(r.File, inside)
	if err != nil {
		return nil, notOurs(inside, err)
	}
	at, err := r.locate(file)
	switch {
	case err != nil:
	case at.path != inside:
		err = fmt.Errorf("a link leads it to %q", at.path)
	case !isFile(file, source) && !isMountOf(at.mount, resolveDir(source), r.mounts):
		err = errors.New("another file has taken its place")
	case readOnly && !hasAll(strings.Split(at.mount.Options, ","), "ro", "nosuid", "nodev"):
		err = errors.New("it is not mounted ro, nosuid and nodev")
	}
	if err != nil {
		_ = file.Close()
		return nil, notOurs(inside, err)
	}
	logrus.Debugf("%s is the host's %q", inside, source)
	return file, nil
}

func notOurs(inside string, why error) error {
	return fmt.Errorf("the container's %s is not our file (%w), so no cap would hold; remove the volume or the link that leads into or out of %s",
		inside, why, layout.TenantDir)
}

func isFile(file *os.File, name string) bool {
	have, errHave := file.Stat()
	want, errWant := os.Stat(name)
	return errHave == nil && errWant == nil && os.SameFile(have, want)
}

// isMountOf reports whether m was made from the host's path source, by the kernel's
// table of mounts. That still tells where the files cannot be compared: in a user
// namespace the hook may not look into a share's folder, and an upgrade may have
// replaced the file since the runtime mounted it.
func isMountOf(m *mountinfo.Info, source string, table []*mountinfo.Info) bool {
	return slices.ContainsFunc(table, func(host *mountinfo.Info) bool {
		rest, ok := under(source, host.Mountpoint)
		return ok && host.Major == m.Major && host.Minor == m.Minor && path.Join(host.Root, rest) == strings.TrimSuffix(m.Root, "//deleted")
	})
}

// resolveDir follows the links in as much of a host path's folder as the hook may look into.
func resolveDir(file string) string {
	dir, name := filepath.Dir(file), filepath.Base(file)
	resolved, err := filepath.EvalSymlinks(dir)
	if err != nil && dir != file {
		resolved = resolveDir(dir)
	}
	return filepath.Join(resolved, name)
}

// checkLandings refuses an image whose links have led the runtime to mount one of
// the driver's files over the kernel's, such as /dev/null. The driver's mounts,
// and ours, are those of files with nosuid and nodev.
func (r *root) checkLandings(mounts []specs.Mount) error {
	for _, m := range mounts {
		if !hasAll(m.Options, "nosuid", "nodev") || inKernelFolder(path.Join("/", m.Destination)) {
			continue
		}
		file, err := pathrs.OpenatInRoot(r.File, m.Destination)
		if err != nil {
			continue // a later mount hides it
		}
		at, errPath := r.pathOf(file)
		info, errStat := file.Stat()
		if err := errors.Join(errPath, errStat, file.Close()); err != nil {
			return fmt.Errorf("looking at the container's %q: %w", m.Destination, err)
		}
		if !info.IsDir() && inKernelFolder(at) {
			return fmt.Errorf("a link in the container leads %q to %q, where nothing may be mounted; remove that link", m.Destination, at)
		}
	}
	return nil
}

func hasAll(options []string, wanted ...string) bool {
	return !slices.ContainsFunc(wanted, func(option string) bool { return !slices.Contains(options, option) })
}
