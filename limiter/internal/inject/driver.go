package inject

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"golang.org/x/sync/singleflight"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
)

// discovery is NVIDIA's own edits for the driver, which are slow to find. They
// hold for as long as the files that they name stay the same.
type discovery struct {
	lib    nvcdi.Interface
	common found

	cards   sync.Map // of found, by cardKey
	finding singleflight.Group
}

// found is some edits, and the state of the files that they were made from.
type found struct {
	edits cdi.ContainerEdits
	files snapshot
}

// driverEdits gives the cards and the driver as they are, as NVIDIA's toolkit does.
// The slices are the caller's, but what they point to is not.
func (in *Injector) driverEdits(ctx context.Context, uuids []string) (edits cdi.ContainerEdits, err error) {
	d := in.last.Load()
	if d == nil || d.common.files.changed() {
		if d, err = together(ctx, &in.finding, "", in.discover); err != nil {
			return edits, fmt.Errorf("finding the driver's files under %s: %w; check the driver's install and --driver-root", in.Driver.Root, err)
		}
	}
	all := []cdi.ContainerEdits{d.common.edits}
	for _, uuid := range uuids {
		card, err := d.card(ctx, in.cardKey(uuid), uuid)
		if err != nil {
			return edits, fmt.Errorf("finding the device nodes of %s: %w", uuid, err)
		}
		all = append(all, card)
	}
	for _, e := range all {
		edits.Env = append(edits.Env, e.Env...)
		for _, node := range e.DeviceNodes {
			// With its type and numbers, a node can be applied from a pod that lacks the host's devices.
			if node = new(*node); node.Major != 0 {
				node.Type = cmp.Or(node.Type, "c")
			}
			edits.DeviceNodes = append(edits.DeviceNodes, node)
		}
		edits.Mounts = append(edits.Mounts, e.Mounts...)
		edits.Hooks = append(edits.Hooks, e.Hooks...)
		edits.AdditionalGIDs = append(edits.AdditionalGIDs, e.AdditionalGIDs...)
	}
	return edits, nil
}

// together has all who want the same result wait for one call, each until its
// ctx ends. The call itself goes on, for nothing can interrupt NVML.
func together[T any](ctx context.Context, calls *singleflight.Group, key string, call func() (T, error)) (result T, err error) {
	select {
	case done := <-calls.DoChan(key, func() (any, error) { return call() }):
		return done.Val.(T), done.Err
	case <-ctx.Done():
		return result, context.Cause(ctx)
	}
}

func (in *Injector) discover() (*discovery, error) {
	devRoot := gpu.DevRoot(in.Driver.Root)
	if _, err := os.Stat("/dev/nvidia-uvm"); err != nil && devRoot == "/" {
		loadUVM()
	}
	libcuda, err := in.Driver.Library("libcuda.so.1")
	if err != nil {
		return nil, err
	}
	// Taken first, so that a part which is installed during the search is not missed.
	files := takeSnapshot(in.optionalParts(filepath.Dir(libcuda)))
	lib, err := nvcdi.New(
		nvcdi.WithLogger(gpu.Quiet()),
		nvcdi.WithMode(nvcdi.ModeNvml),
		nvcdi.WithNvmlLib(installed{in.Driver.NVML, in.version(libcuda)}),
		nvcdi.WithDriverRoot(in.Driver.Root),
		nvcdi.WithDevRoot(devRoot),
		nvcdi.WithNVIDIACDIHookPath(filepath.Join(in.Install.Libexec, "nvidia-cdi-hook")),
		nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils),
		// It would let a tenant's variable replace the limit that we set in the driver.
		nvcdi.WithDisabledHooks("apply-cuda-memory-limits"),
	)
	if err != nil {
		return nil, err
	}
	common, err := lib.GetCommonEdits()
	if err != nil {
		return nil, err
	}
	edits := *common.ContainerEdits
	maps.Copy(files, takeSnapshot(hostPaths(edits)))
	d := &discovery{lib: lib, common: found{edits, files}}
	in.last.Store(d)
	return d, nil
}

// optionalParts gives the paths that change when a part of the driver, such as its
// video libraries, is installed or started after the rest.
func (in *Injector) optionalParts(libraries string) []string {
	paths := []string{libraries, filepath.Join(libraries, "vdpau"), filepath.Join(libraries, "libcuda.so.1")}
	for _, path := range []string{"etc/ld.so.cache", "usr/bin", "run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"} {
		paths = append(paths, filepath.Join(in.Driver.Root, path))
	}
	for _, node := range []string{"nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset", "dri"} {
		paths = append(paths, filepath.Join(gpu.DevRoot(in.Driver.Root), "dev", node))
	}
	return paths
}

// loadUVM has NVIDIA's helper load the module that CUDA needs. On the host the
// first CUDA program does that, but a container cannot.
func loadUVM() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	_ = exec.CommandContext(ctx, "nvidia-modprobe", "-u", "-c=0").Run() // the node is looked for again at each grant
}

// version gives the driver whose files containers get: the running one while
// its files last, and after an upgrade the one on disk.
func (in *Injector) version(libcuda string) string {
	if _, err := os.Stat(filepath.Join(filepath.Dir(libcuda), "libcuda.so."+in.Driver.Version)); err == nil {
		return in.Driver.Version
	}
	return strings.TrimPrefix(filepath.Base(libcuda), "libcuda.so.")
}

// installed is NVML, but with the version by which nvcdi is to find files.
type installed struct {
	nvml.Interface
	version string
}

func (i installed) SystemGetDriverVersion() (string, nvml.Return) {
	return i.version, nvml.SUCCESS
}

// Init and Shutdown do nothing: NVML is running, and either may touch every card, a hung one too.
func (installed) Init() nvml.Return     { return nvml.SUCCESS }
func (installed) Shutdown() nvml.Return { return nvml.SUCCESS }

// cardKey holds the minor, since a change of MIG mode can give a card the node that another had.
func (in *Injector) cardKey(uuid string) string {
	for _, card := range in.Driver.Cards {
		if card.UUID == uuid {
			return fmt.Sprint(uuid, " ", card.DeviceMinor())
		}
	}
	return uuid
}

// card waits for no other card, so one that hangs delays only its own tenants.
func (d *discovery) card(ctx context.Context, key, uuid string) (cdi.ContainerEdits, error) {
	if last, ok := d.cards.Load(key); ok && !last.(found).files.changed() {
		return last.(found).edits, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, gpu.Timeout, gpu.ErrHung)
	defer cancel()
	return together(ctx, &d.finding, key, func() (cdi.ContainerEdits, error) {
		devices, err := d.lib.GetDeviceSpecsByID(uuid)
		if err != nil {
			return cdi.ContainerEdits{}, err
		}
		if len(devices) == 0 || len(devices[0].ContainerEdits.DeviceNodes) == 0 {
			return cdi.ContainerEdits{}, errors.New("it has none; run `nvidia-smi` as root to make them")
		}
		edits := devices[0].ContainerEdits
		d.cards.Store(key, found{edits, takeSnapshot(hostPaths(edits))})
		return edits, nil
	})
}

func hostPaths(edits cdi.ContainerEdits) []string {
	var paths []string
	for _, m := range edits.Mounts {
		paths = append(paths, m.HostPath)
	}
	for _, node := range edits.DeviceNodes {
		paths = append(paths, cmp.Or(node.HostPath, node.Path))
	}
	return paths
}
