package setup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// HostName is what `setup` calls the host itself.
const HostName = "host"

// loaderConfig sorts before the driver's own, so that ours comes first in the loader's cache.
const loaderConfig = "/etc/ld.so.conf.d/000-0-gpu-shared.conf"

const hostManifest = "/etc/" + layout.VulkanManifest

var (
	// ErrNoDriver means that there is nothing yet for Host to stand before.
	ErrNoDriver = errors.New("NVIDIA's driver is not installed")
	// ErrHostNotSetUp is the cause of the Problem with a host that has not been set up.
	ErrHostNotSetUp = errors.New("a program on the host that is not started by `gpu-shared exec` has no share")
)

// Host puts the intercept libraries first in the loader's cache. cuda-intercept/build.mk says how they find the real ones.
type Host struct {
	StateDir string
	// Desktop gives shares to compositors and windows that draw with Vulkan too, until Undo.
	Desktop bool
	// FindDriver gives the real file behind one of the driver's libraries.
	FindDriver func(name string) (string, error)
}

const rerunHost = "run `gpu-shared setup host` as root"

func systemDir() (string, error) {
	install, err := layout.FindInstall()
	return filepath.Dir(install.Library("system", layout.Libraries[0], false)), err
}

// links gives the target of each link under layout.HostDir. They name the driver by its soname, which an upgrade
// keeps. The later ones are for a driver that has been installed again in another way.
func (h Host) links() (map[string]string, error) {
	stateDir, err := filepath.Abs(h.StateDir)
	links := map[string]string{layout.HostState(): stateDir}
	multiarch := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH] + "-linux-gnu"
	for _, name := range layout.Libraries {
		file, err := h.FindDriver(name + ".1")
		if err != nil {
			return nil, &Problem{ErrNoDriver, "install it, and " + rerunHost}
		}
		for place, dir := range []string{filepath.Dir(file), "/usr/lib/" + multiarch, "/usr/lib64", "/usr/lib"} {
			links[filepath.Join(layout.HostDir, strconv.Itoa(place), name+".nvidia")] = filepath.Join(dir, name+".1")
		}
	}
	return links, err
}

// Add leaves the host as it was if the libraries do not then load.
func (h Host) Add(ctx context.Context, o Options) error {
	dir, errDir := systemDir()
	links, err := h.links()
	if err := errors.Join(err, errDir); err != nil {
		return err
	}
	if o.DryRun {
		fmt.Fprintf(o.Out, "host: would name %s in %s, link the driver under %s, write %s, and run ldconfig.\n", dir, loaderConfig, layout.HostDir, hostManifest)
		return nil
	}
	unlock, err := o.lock()
	if err != nil {
		return err
	}
	defer unlock()
	if err := checkOwnership(dir); err != nil {
		return err
	}
	for link, target := range links {
		folder := filepath.Dir(link)
		err = errors.Join(err, os.MkdirAll(folder, 0o755), os.Chmod(folder, 0o755), os.Chmod(filepath.Dir(folder), 0o755), renameio.Symlink(target, link))
	}
	if err == nil {
		err = write(loaderConfig, []byte("# `gpu-shared setup host --undo` removes this.\n"+dir+"\n"))
	}
	if err == nil {
		err = h.addVulkan(dir)
	}
	ctx = context.WithoutCancel(ctx)
	if err == nil {
		_, err = ldconfig(ctx, "-X")
	}
	if err == nil {
		err = h.Check(ctx)
	}
	if err != nil {
		return errors.Join(err, removeHost(ctx))
	}
	fmt.Fprintln(o.Out, "host: each CUDA or Vulkan program that starts from now on has a share.")
	return nil
}

func (h Host) addVulkan(dir string) error {
	defer unix.Umask(unix.Umask(0o022)) // every user's loader reads it
	err := write(hostManifest, layout.ManifestOf(filepath.Join(dir, layout.VulkanLayer)))
	if err == nil && h.Desktop {
		err = write(layout.DesktopFile, []byte("Compositors and windows that draw with Vulkan get shares while this file exists.\n"))
	}
	return err
}

// checkOwnership refuses libraries that a user could replace, since root's programs will load them. All others must be able to read them.
func checkOwnership(dir string) error {
	for ; dir != "/"; dir = filepath.Dir(dir) {
		var stat unix.Stat_t
		err := unix.Stat(dir, &stat)
		if writable := stat.Mode&0o022 != 0 && stat.Mode&unix.S_ISVTX == 0; err != nil || stat.Uid != 0 || writable || stat.Mode&0o001 == 0 {
			return problem("install gpu-shared with `make install` or from a package, and run that copy", "every user would load our libraries from under %s, which must be open to all and writable only by root", dir)
		}
	}
	return nil
}

// Undo leaves running programs in their shares.
func (Host) Undo(ctx context.Context, o Options) error {
	_, errConfig := os.Lstat(loaderConfig)
	if _, err := os.Lstat(layout.HostDir); err != nil && errConfig != nil {
		return nil
	}
	if o.DryRun {
		fmt.Fprintf(o.Out, "host: would remove %s, %s and %s, and run ldconfig.\n", loaderConfig, hostManifest, layout.HostDir)
		return nil
	}
	unlock, err := o.lock()
	if err != nil {
		return err
	}
	defer unlock()
	if err := removeHost(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	fmt.Fprintln(o.Out, "host: programs that start from now on get the bare driver.")
	return nil
}

// removeHost keeps the links for as long as the cache may name the libraries that need them.
func removeHost(ctx context.Context) error {
	if err := errors.Join(write(hostManifest, nil), write(loaderConfig, nil)); err != nil {
		return err
	}
	if _, err := ldconfig(ctx, "-X"); err != nil {
		return err
	}
	return os.RemoveAll(layout.HostDir)
}

func ldconfig(ctx context.Context, flag string) ([]byte, error) {
	program, err := exec.LookPath("ldconfig")
	if err != nil {
		program = "/sbin/ldconfig"
	}
	return run(ctx, program, flag)
}

// Check gives nil if programs on the host, and the tools that copy the driver, get what they should.
func (h Host) Check(ctx context.Context) error {
	if _, err := os.Stat(loaderConfig); err != nil {
		return &Problem{ErrHostNotSetUp, rerunHost}
	}
	dir, errDir := systemDir()
	links, errLinks := h.links()
	cache, err := ldconfig(ctx, "-p")
	if err := errors.Join(errDir, errLinks, err); err != nil {
		return err
	}
	if manifest, _ := os.ReadFile(hostManifest); !bytes.Contains(manifest, []byte(filepath.Join(dir, layout.VulkanLayer))) {
		return problem(rerunHost, "%s does not name our layer, so Vulkan programs get no share", hostManifest)
	}
	for link, target := range links {
		if now, _ := os.Readlink(link); now != target {
			return problem(rerunHost, "%s leads to %q, and should lead to %s", link, now, target)
		}
	}
	for _, name := range layout.Libraries {
		for _, name := range []string{name + ".1", name} {
			entries := regexp.MustCompile(`(?m)^\s*`+regexp.QuoteMeta(name)+` \(libc6,(?:x86-64|AArch64).*`).FindAll(cache, -1)
			loaded := slices.IndexFunc(entries, func(entry []byte) bool { return !bytes.Contains(entry, []byte(`"copied"`)) })
			switch {
			case loaded < 0 || !bytes.HasSuffix(entries[loaded], []byte(filepath.Join(dir, name))):
				return problem("have "+loaderConfig+" come before the driver's folder in /etc/ld.so.conf, and "+rerunHost, "our %s is not the first in the loader's cache", name)
			case loaded == 0:
				return problem("check that `nvidia-smi` works and that glibc is 2.33 or later, and "+rerunHost, "the loader's cache lacks the %s that Apptainer is to copy", name)
			}
		}
	}
	return nil
}
