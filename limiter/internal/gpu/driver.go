// Package gpu finds the NVIDIA driver and its cards, and asks NVML about them.
package gpu

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

// Driver is the NVIDIA driver under one root.
type Driver struct {
	Root    string
	Version string
	NVML    nvml.Interface
	// Cards are in NVML's order.
	Cards []*Card
}

// Load is Open, but returns when ctx ends.
func Load(ctx context.Context, root string) (*Driver, error) {
	return await(ctx, func() (*Driver, error) { return Open(root) })
}

// Open starts NVML, which stays loaded for the life of the process: a call may
// be stuck in a hung card at any time.
func Open(root string) (*Driver, error) {
	d := &Driver{Root: root}
	path, err := d.Library("libnvidia-ml.so.1")
	if err != nil {
		return nil, err
	}
	d.NVML = nvml.New(nvml.WithLibraryPath(path))
	if ret := d.NVML.Init(); ret != nvml.SUCCESS {
		return nil, fmt.Errorf("starting NVML from %s: %w; check that `nvidia-smi` works", path, ret)
	}
	var ret nvml.Return
	if d.Version, ret = d.NVML.SystemGetDriverVersion(); ret != nvml.SUCCESS {
		return nil, fmt.Errorf("asking NVML for the driver's version: %w", ret)
	}
	count, ret := d.NVML.DeviceGetCount()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("asking NVML for the number of GPUs: %w", ret)
	}
	if count == 0 {
		return nil, fmt.Errorf("driver %s has no GPU; check `nvidia-smi -L`", d.Version)
	}
	d.Cards = findCards(d, count)
	return d, nil
}

// Library gives the real file behind one of the driver's libraries. It looks
// anew each time, since the driver may have been upgraded.
func (d *Driver) Library(name string) (string, error) {
	// With no root named, the driver is wherever the loader would find it.
	if d.Root == "/" {
		for _, dir := range filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")) {
			if !filepath.IsAbs(dir) || filepath.Base(dir) == "stubs" {
				continue
			}
			if path, err := filepath.EvalSymlinks(filepath.Join(dir, name)); err == nil {
				return path, nil
			}
		}
	}
	paths, err := lookup.NewLibraryLocator(lookup.WithRoot(d.Root), lookup.WithLogger(Quiet())).Locate(name)
	if err != nil || len(paths) == 0 {
		return "", fmt.Errorf("found no %s under %s; install NVIDIA's driver, or name its root with --driver-root", name, d.Root)
	}
	return filepath.EvalSymlinks(paths[0])
}

// Quiet gives a logger for NVIDIA's libraries, which warn of each optional file that a driver lacks.
func Quiet() *logrus.Logger {
	log := logrus.New()
	log.SetOutput(io.Discard)
	return log
}

// has reports whether this NVML exports a function. Calling one that it lacks ends the process.
func (d *Driver) has(function string) bool {
	return d.NVML.Extensions().LookupSymbol(function) == nil
}

// pidsAreOurs reports whether the pids that NVML gives mean anything here.
// Before 535.113 they were the host's, whatever the caller's namespace.
func (d *Driver) pidsAreOurs() bool {
	var major, minor int
	_, _ = fmt.Sscanf(d.Version, "%d.%d", &major, &minor) // an odd version counts as old
	return major > 535 || major == 535 && minor >= 113 || proc.InHostNamespace()
}
