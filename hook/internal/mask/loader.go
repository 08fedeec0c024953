package mask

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
)

// This file knows where a container's loader looks for a library.

const (
	loaderCache  = "/etc/ld.so.cache"
	maxCacheSize = 16 << 20
	maxDirSize   = 4096

	whyCache = "it is in " + loaderCache
)

// candidate is a path in the container from which a library could be loaded.
type candidate struct{ path, why string }

// candidates gives the paths at which the loader could find a library, such as "libcuda.so".
func candidates(name string, cache, dirs []string, process *specs.Process) []candidate {
	var all []candidate
	for _, entry := range cache {
		if base := path.Base(entry); path.IsAbs(entry) && (base == name || base == name+".1") {
			all = append(all, candidate{entry, whyCache})
		}
	}
	for _, dir := range dirs {
		const why = "its folder is on LD_LIBRARY_PATH, or holds CUDA's compatibility driver"
		all = append(all, candidate{dir + "/" + name, why}, candidate{dir + "/" + name + ".1", why})
	}
	for _, file := range variable(process, "LD_PRELOAD", " ") {
		if strings.Contains(file, "/") && strings.HasPrefix(path.Base(file), name) {
			all = append(all, candidate{absolute(process, file), "it is in LD_PRELOAD"})
		}
	}
	return all
}

// searchPath gives the folders that the loader tries before its cache. An empty
// entry, as `LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH` leaves, is the working folder.
func searchPath(process *specs.Process) []string {
	dirs := variable(process, "LD_LIBRARY_PATH", ";")
	for i, dir := range dirs {
		dirs[i] = absolute(process, dir)
	}
	return dirs
}

// variable gives the entries of a list that colons, or another separator, divide.
func variable(process *specs.Process, name, separator string) []string {
	var entries []string
	for _, entry := range process.Env {
		if list, ok := strings.CutPrefix(entry, name+"="); ok && list != "" {
			entries = append(entries, strings.Split(strings.ReplaceAll(list, separator, ":"), ":")...)
		}
	}
	return entries
}

// absolute does not clean the path, since ".." after a link leads to the parent of its target.
func absolute(process *specs.Process, file string) string {
	if path.IsAbs(file) {
		return file
	}
	return process.Cwd + "/" + file
}

// withHardwareDirs adds the subfolders, for particular processors, that the loader tries first.
func (r *root) withHardwareDirs(dirs []string) []string {
	all := slices.Clone(dirs)
	for _, dir := range dirs {
		all = append(all, r.list(dir+"/glibc-hwcaps")...)
	}
	return all
}

// compatDirs gives the folders where CUDA images keep a driver of their own,
// which their entry points put on the loader's path.
func (r *root) compatDirs() []string {
	var dirs []string
	for _, cuda := range r.list("/usr/local") {
		if strings.HasPrefix(path.Base(cuda), "cuda") {
			dirs = append(dirs, cuda+"/compat", cuda+"/compat/lib", cuda+"/compat/lib.real")
		}
	}
	return dirs
}

// readCache gives the strings in the loader's cache. Every library's path is one
// of them, in each of the formats that ldconfig has written.
func (r *root) readCache() ([]string, error) {
	file, err := r.open(loaderCache, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxCacheSize+1))
	if len(data) > maxCacheSize {
		return nil, fmt.Errorf("it is larger than %d MiB", maxCacheSize>>20)
	}
	return strings.Split(string(data), "\x00"), err
}

func (r *root) list(dir string) []string {
	file, err := r.open(dir, os.ModeDir)
	if err != nil {
		return nil
	}
	defer file.Close()
	names, _ := file.Readdirnames(maxDirSize)
	for i, name := range names {
		names[i] = dir + "/" + name
	}
	slices.Sort(names)
	return names
}

// open opens a path for reading only if it is of that kind and not the kernel's.
// To open or read a device, a FIFO or a file such as /proc/kmsg can block, or act on the host.
func (r *root) open(name string, kind os.FileMode) (*os.File, error) {
	handle, err := pathrs.OpenatInRoot(r.File, name)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	at, err := r.locate(handle)
	if err != nil {
		return nil, err
	}
	if at.kind != kind || slices.Contains(kernelFileSystems, at.mount.FSType) {
		return nil, fmt.Errorf("it leads to %q, of type %v on %s", at.path, at.kind, at.mount.FSType)
	}
	return pathrs.Reopen(handle, unix.O_RDONLY)
}
