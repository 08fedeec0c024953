// Package cover sees to it that every ordinary way to the driver's libraries in
// a container leads to ours.
//
// The image is not trusted: its paths may be links to anywhere. So each is
// resolved inside the root, and used only through the descriptor.
package cover

import (
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
)

const (
	loaderCache  = "/etc/ld.so.cache"
	maxCacheSize = 16 << 20
	maxDirSize   = 4096
)

// Root mounts our libraries over any others that the container's loader could
// find, and fails if it would find none. It must run in the container's mount namespace.
func Root(dir string, process *specs.Process) error {
	root, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer root.Close()
	cache, err := readCache(root)
	if err != nil {
		return fmt.Errorf("reading the container's %s: %w; make it a plain file in the image", loaderCache, err)
	}
	dirs := append(searchPath(process), compatDirs(root)...)
	for _, name := range layout.Libraries {
		if err := coverLibrary(root, name, cache, dirs); err != nil {
			return err
		}
	}
	return nil
}

func coverLibrary(root *os.File, name string, cache []string, dirs []string) error {
	ours, err := pathrs.OpenatInRoot(root, path.Join(layout.TenantDir, name+".1"))
	if err != nil {
		return fmt.Errorf("our %s.1 is not in the container: %w; mount nothing over %s", name, err, layout.TenantDir)
	}
	defer ours.Close()

	found := false
	for _, entry := range cache {
		if base := path.Base(entry); path.IsAbs(entry) && (base == name || base == name+".1") {
			exists, err := coverFile(root, entry, ours)
			if err != nil {
				return err
			}
			found = found || exists && base != name
		}
	}
	if !found {
		return fmt.Errorf("the container's loader would not find our %s.1, so no cap would hold; let NVIDIA's hook write %s", name, loaderCache)
	}
	for _, dir := range dirs {
		for _, base := range []string{name, name + ".1"} {
			if _, err := coverFile(root, path.Join(dir, base), ours); err != nil {
				return err
			}
		}
	}
	return nil
}

// readCache gives the strings in the loader's cache. Every library's path is one
// of them, in each of the formats that ldconfig has written.
func readCache(root *os.File) ([]string, error) {
	file, err := open(root, loaderCache, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxCacheSize))
	return strings.Split(string(data), "\x00"), err
}

// open opens a path for reading only if it is of that type, so never a device or a FIFO.
func open(root *os.File, name string, kind os.FileMode) (*os.File, error) {
	handle, err := pathrs.OpenatInRoot(root, name)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return nil, err
	}
	if info.Mode().Type() != kind {
		return nil, fmt.Errorf("its mode is %v", info.Mode())
	}
	return pathrs.Reopen(handle, unix.O_RDONLY)
}

// searchPath gives the folders that the loader tries before its cache.
func searchPath(process *specs.Process) []string {
	var dirs []string
	for _, entry := range process.Env {
		if list, ok := strings.CutPrefix(entry, "LD_LIBRARY_PATH="); ok {
			for dir := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ':' || r == ';' }) {
				if !path.IsAbs(dir) {
					dir = path.Join(process.Cwd, dir)
				}
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}

// compatDirs gives the folders where CUDA images keep a driver of their own,
// which their entry points put on the loader's path.
func compatDirs(root *os.File) []string {
	var dirs []string
	for _, cuda := range list(root, "/usr/local") {
		if strings.HasPrefix(path.Base(cuda), "cuda") {
			compat := path.Join(cuda, "compat")
			dirs = append(dirs, compat, compat+"/lib", compat+"/lib.real")
		}
	}
	return dirs
}

func list(root *os.File, dir string) []string {
	file, err := open(root, dir, os.ModeDir)
	if err != nil {
		return nil
	}
	defer file.Close()
	names, _ := file.Readdirnames(maxDirSize)
	for i, name := range names {
		names[i] = path.Join(dir, name)
	}
	slices.Sort(names)
	return names
}
