package inject

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// discovery is NVIDIA's own edits for the driver, which are slow to find. They
// hold for as long as the files that they name stay the same.
type discovery struct {
	lib    nvcdi.Interface
	common cdi.ContainerEdits
	cards  map[string]cdi.ContainerEdits
	files  map[string]os.FileInfo // nil for a file that was missing
}

// driverEdits gives the edits that a container would get with no cap. The
// slices are the caller's, but what they point to is not.
func (in *Injector) driverEdits(gpus []share.GPU) (edits cdi.ContainerEdits, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.found == nil || in.found.stale() {
		if in.found, err = in.discover(); err != nil {
			return edits, fmt.Errorf("finding the driver's files under %s: %w; check the driver's install and --driver-root", in.Driver.Root, err)
		}
	}
	all := []cdi.ContainerEdits{in.found.common}
	for _, g := range gpus {
		card, err := in.found.card(g.UUID)
		if err != nil {
			return edits, fmt.Errorf("finding the device nodes of %s: %w", g.UUID, err)
		}
		all = append(all, card)
	}
	for _, e := range all {
		edits.Env = append(edits.Env, e.Env...)
		edits.DeviceNodes = append(edits.DeviceNodes, e.DeviceNodes...)
		edits.Mounts = append(edits.Mounts, e.Mounts...)
		edits.Hooks = append(edits.Hooks, e.Hooks...)
		edits.AdditionalGIDs = append(edits.AdditionalGIDs, e.AdditionalGIDs...)
	}
	return edits, nil
}

// devRoot gives the root of the driver's nodes. The GPU Operator keeps them
// under its driver root; GKE leaves them in /dev.
func (in *Injector) devRoot() string {
	if _, err := os.Stat(filepath.Join(in.Driver.Root, "dev")); err != nil {
		return "/"
	}
	return in.Driver.Root
}

func (in *Injector) discover() (*discovery, error) {
	devRoot := in.devRoot()
	uvm := filepath.Join(devRoot, "dev", "nvidia-uvm")
	if _, err := os.Stat(uvm); err != nil && devRoot == "/" {
		loadUVM()
	}
	libcuda, err := in.Driver.Library("libcuda.so.1")
	if err != nil {
		return nil, err
	}
	lib, err := nvcdi.New(
		nvcdi.WithLogger(gpu.Quiet()),
		nvcdi.WithMode(nvcdi.ModeNvml),
		nvcdi.WithNvmlLib(installed{in.Driver.NVML, in.version(libcuda)}),
		nvcdi.WithDriverRoot(in.Driver.Root),
		nvcdi.WithDevRoot(devRoot),
		nvcdi.WithNVIDIACDIHookPath(filepath.Join(in.Install.Libexec, "nvidia-cdi-hook")),
		nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils),
		// The first would put an image's own driver before ours, and the second
		// lets a tenant's variable replace the limit that we set in the driver.
		nvcdi.WithDisabledHooks(nvcdi.EnableCudaCompatHook, "apply-cuda-memory-limits"),
	)
	if err != nil {
		return nil, err
	}
	common, err := lib.GetCommonEdits()
	if err != nil {
		return nil, err
	}
	d := &discovery{lib: lib, common: *common.ContainerEdits, cards: map[string]cdi.ContainerEdits{}, files: map[string]os.FileInfo{}}
	// A tenant of the host's MPS server would hold memory under that server's pid.
	d.common.Mounts = slices.DeleteFunc(d.common.Mounts, func(m *cdi.Mount) bool { return m.ContainerPath == "/tmp/nvidia-mps" })
	d.note(uvm)
	d.note(filepath.Join(filepath.Dir(libcuda), "libcuda.so.1"))
	d.noteAll(d.common)
	return d, nil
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

func (d *discovery) card(uuid string) (cdi.ContainerEdits, error) {
	if edits, ok := d.cards[uuid]; ok {
		return edits, nil
	}
	devices, err := gpu.Patiently(func() ([]cdi.Device, error) { return d.lib.GetDeviceSpecsByID(uuid) })
	if err != nil {
		return cdi.ContainerEdits{}, err
	}
	if len(devices) == 0 || len(devices[0].ContainerEdits.DeviceNodes) == 0 {
		return cdi.ContainerEdits{}, fmt.Errorf("it has none; run `nvidia-smi` as root to make them")
	}
	d.cards[uuid] = devices[0].ContainerEdits
	d.noteAll(d.cards[uuid])
	return d.cards[uuid], nil
}

func (d *discovery) noteAll(edits cdi.ContainerEdits) {
	for _, m := range edits.Mounts {
		d.note(m.HostPath)
	}
	for _, node := range edits.DeviceNodes {
		if node.HostPath != "" {
			d.note(node.HostPath)
		} else {
			d.note(node.Path)
		}
	}
}

func (d *discovery) note(path string) {
	d.files[path], _ = os.Stat(path)
}

func (d *discovery) stale() bool {
	for path, was := range d.files {
		if now, _ := os.Stat(path); (now != nil || was != nil) && !os.SameFile(now, was) {
			return true
		}
	}
	return false
}
