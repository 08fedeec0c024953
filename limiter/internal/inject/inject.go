// Package inject makes the CDI edits that give a tenant its share: devices, the
// driver's files, our libraries, the share's pages and the hooks.
package inject

import (
	"cmp"
	"context"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/singleflight"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// driverDir holds the real libraries, in a tenant's folder.
const driverDir = "driver"

// Injector makes edits for one node.
type Injector struct {
	Driver   *gpu.Driver
	Install  layout.Install
	StateDir string
	// Log may be nil. If it is at the debug level, so are the hooks.
	Log *logrus.Logger

	last    atomic.Pointer[discovery]
	finding singleflight.Group
}

// WholeCardEdits gives the edits for a share with isolation=none.
func (in *Injector) WholeCardEdits(ctx context.Context, r ledger.Record) (cdi.ContainerEdits, error) {
	edits, err := in.driverEdits(ctx, uuidsOf(r.Share.GPUs))
	if err != nil {
		return edits, err
	}
	return in.withHooks(edits, r)
}

// sharedDriverEdits is driverEdits for a tenant that has neighbours. Its image's own driver would
// come before ours, and a client of the host's MPS server would hold memory under that server's pid.
func (in *Injector) sharedDriverEdits(ctx context.Context, uuids []string) (cdi.ContainerEdits, error) {
	edits, err := in.driverEdits(ctx, uuids)
	edits.Hooks = slices.DeleteFunc(edits.Hooks, func(h *cdi.Hook) bool { return slices.Contains(h.Args, string(nvcdi.EnableCudaCompatHook)) })
	edits.Mounts = slices.DeleteFunc(edits.Mounts, func(m *cdi.Mount) bool { return m.ContainerPath == "/tmp/nvidia-mps" })
	return edits, err
}

// ContainerEdits gives the edits for a share whose pages are in dir.
func (in *Injector) ContainerEdits(ctx context.Context, r ledger.Record, dir string) (cdi.ContainerEdits, error) {
	edits, err := in.sharedDriverEdits(ctx, uuidsOf(r.Share.GPUs))
	if err != nil {
		return edits, err
	}
	for _, name := range layout.Libraries {
		ours, err := library(in.Install, "container", name, &r.Share)
		if err != nil {
			return edits, err
		}
		if edits.Mounts, err = substitute(edits.Mounts, name, ours); err != nil {
			return edits, err
		}
	}
	if edits.Mounts, err = withVulkan(in.Install, edits.Mounts, dir); err != nil {
		return edits, err
	}
	// Files and not their folder, so that the tenant can replace neither.
	edits.Mounts = append(
		edits.Mounts,
		bind(filepath.Join(dir, pages.LimitsFile), filepath.Join(layout.TenantDir, pages.LimitsFile), "ro", "noexec"),
		bind(filepath.Join(dir, pages.UsageFile), filepath.Join(layout.TenantDir, pages.UsageFile), "rw", "noexec"),
	)
	return in.withHooks(edits, r)
}

func uuidsOf(gpus []share.GPU) []string {
	uuids := make([]string, len(gpus))
	for i, g := range gpus {
		uuids[i] = g.UUID
	}
	return uuids
}

func (in *Injector) withHooks(edits cdi.ContainerEdits, r ledger.Record) (cdi.ContainerEdits, error) {
	program := filepath.Join(in.Install.Bin, layout.HookProgram)
	// A hook with no environment of its own may be given the container's.
	env := []string{layout.StateDirVariable + "=" + in.StateDir}
	if in.Log != nil && in.Log.IsLevelEnabled(logrus.DebugLevel) {
		env = append(env, layout.LogLevelVariable+"=debug")
	}
	hook := func(stage string, args ...string) *cdi.Hook {
		return &cdi.Hook{HookName: stage, Path: program, Args: append([]string{layout.HookProgram}, args...), Env: slices.Clip(env)}
	}
	edits.Hooks = append(edits.Hooks, hook("createRuntime", "bind", string(r.Share.ID)))
	if !r.Share.Partitioned() && !r.WholeCards {
		edits.Hooks = append(edits.Hooks, hook("createContainer", "check"))
	}
	if !r.LastsUntilReleased() {
		edits.Hooks = append(edits.Hooks, hook("poststop", "release", string(r.Share.ID)))
	}
	for _, h := range edits.Hooks {
		if _, err := os.Stat(h.Path); err != nil {
			return edits, fmt.Errorf("a hook is missing: %w; install gpu-shared again", err)
		}
	}
	return edits, nil
}

// substitute mounts our library wherever the driver's would have gone, and moves
// the driver's to the private path that ours is linked against.
func substitute(mounts []*cdi.Mount, name, ours string) ([]*cdi.Mount, error) {
	theirs := ""
	for i, m := range mounts {
		if strings.HasPrefix(filepath.Base(m.ContainerPath), name) {
			theirs = cmp.Or(theirs, m.HostPath)
			mounts[i] = bind(ours, m.ContainerPath, "ro")
		}
	}
	if theirs == "" {
		return nil, fmt.Errorf("the driver has no %s; install NVIDIA's compute libraries", name)
	}
	return append(
		mounts,
		bind(theirs, filepath.Join(layout.TenantDir, driverDir, name), "ro"),
		bind(ours, filepath.Join(layout.TenantDir, name+".1"), "ro"), // for the check hook to verify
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
func library(install layout.Install, variant, name string, s *share.Share) (string, error) {
	path := install.Library(variant, name, s.ParkAfterSeconds != 0)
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
