// Package inject makes the edits by which a share reaches its tenant.
package inject

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
)

// driverDir holds the real libraries, in a tenant's folder.
const driverDir = "driver"

// Injector makes edits for one node.
type Injector struct {
	Driver   *gpu.Driver
	Install  layout.Install
	StateDir string

	mu    sync.Mutex
	found *discovery // guarded by mu
}

// Container gives the edits for a share whose pages are in dir.
func (in *Injector) Container(r ledger.Record, dir string) (cdi.ContainerEdits, error) {
	edits, err := in.driverEdits(r.Share.GPUs)
	if err != nil {
		return edits, err
	}
	for _, name := range layout.Libraries {
		ours, err := in.library("container", name)
		if err != nil {
			return edits, err
		}
		if edits.Mounts, err = standIn(edits.Mounts, name, ours); err != nil {
			return edits, err
		}
	}
	// Files and not their folder, so that the tenant can replace neither.
	edits.Mounts = append(
		edits.Mounts,
		bind(filepath.Join(dir, pages.LimitsFile), filepath.Join(layout.TenantDir, pages.LimitsFile), "ro", "noexec"),
		bind(filepath.Join(dir, pages.UsageFile), filepath.Join(layout.TenantDir, pages.UsageFile), "rw", "noexec"),
	)
	return in.withHooks(edits, r)
}

func (in *Injector) withHooks(edits cdi.ContainerEdits, r ledger.Record) (cdi.ContainerEdits, error) {
	program := filepath.Join(in.Install.Bin, layout.HookProgram)
	hook := func(stage string, args ...string) *cdi.Hook {
		return &cdi.Hook{
			HookName: stage,
			Path:     program,
			Args:     append([]string{layout.HookProgram}, args...),
			// A hook with no environment of its own may be given the container's.
			Env: []string{layout.StateDirVariable + "=" + in.StateDir},
		}
	}
	edits.Hooks = append(edits.Hooks, hook("createRuntime", "bind", string(r.Share.ID)))
	if !r.Share.Partitioned() {
		edits.Hooks = append(edits.Hooks, hook("createContainer", "check"))
	}
	if !r.Held() {
		edits.Hooks = append(edits.Hooks, hook("poststop", "release", string(r.Share.ID)))
	}
	for _, h := range edits.Hooks {
		if _, err := os.Stat(h.Path); err != nil {
			return edits, fmt.Errorf("a hook is missing: %w; install gpu-shared again", err)
		}
	}
	return edits, nil
}

// standIn mounts our library wherever the driver's would have gone, and moves
// the driver's to the private path that ours is linked against.
func standIn(mounts []*cdi.Mount, name, ours string) ([]*cdi.Mount, error) {
	theirs := ""
	for i, m := range mounts {
		if strings.HasPrefix(filepath.Base(m.ContainerPath), name) {
			if theirs == "" {
				theirs = m.HostPath
			}
			mounts[i] = bind(ours, m.ContainerPath, "ro")
		}
	}
	if theirs == "" {
		return nil, fmt.Errorf("the driver has no %s; install NVIDIA's compute libraries", name)
	}
	return append(
		mounts,
		bind(theirs, filepath.Join(layout.TenantDir, driverDir, name), "ro"),
		bind(ours, filepath.Join(layout.TenantDir, name+".1"), "ro"), // the check hook's specimen
	), nil
}

func bind(host, container string, options ...string) *cdi.Mount {
	return &cdi.Mount{
		HostPath:      host,
		ContainerPath: container,
		Type:          "bind",
		Options:       append(options, "nosuid", "nodev", "bind", "private"),
	}
}

// library gives the path of one of our libraries, if it is whole. The loader
// would pass over a broken one, and go on to the driver's.
func (in *Injector) library(variant, name string) (string, error) {
	path := filepath.Join(in.Install.Libexec, variant, name+".1")
	file, err := elf.Open(path)
	if err == nil {
		defer file.Close()
		if names, _ := file.DynString(elf.DT_SONAME); slices.Contains(names, name+".1") {
			return path, nil
		}
		err = fmt.Errorf("it is not a %s.1", name)
	}
	return "", fmt.Errorf("the intercept library %s is missing or damaged (%w), so no cap would hold; install gpu-shared again", path, err)
}
