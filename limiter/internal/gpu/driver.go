// Package gpu finds the NVIDIA driver and its cards, and asks NVML about them.
package gpu

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Driver is the NVIDIA driver under one root.
type Driver struct {
	Root    string
	Version string
	// CUDA is the newest version of CUDA that it supports, like "12.4", or "" if NVML cannot tell.
	CUDA string
	NVML nvml.Interface
	// Cards are in NVML's order.
	Cards []*Card

	inHostNamespace bool
	lacksForMIG     string // a function that MIG needs, or ""
}

// Load starts NVML, which stays loaded for the life of the process: a call may
// be stuck in a hung card at any time.
func Load(ctx context.Context, root string) (*Driver, error) {
	return Await(ctx, share.Forever, func() (*Driver, error) { return load(root) })
}

func load(root string) (*Driver, error) {
	d := &Driver{Root: root, inHostNamespace: proc.InHostNamespace()}
	path, err := d.Library("libnvidia-ml.so.1")
	if err != nil {
		return nil, err
	}
	if err := checkLibrary(path); err != nil {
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
	if d.has("nvmlSystemGetCudaDriverVersion") {
		if version, ret := d.NVML.SystemGetCudaDriverVersion(); ret == nvml.SUCCESS {
			d.CUDA = fmt.Sprintf("%d.%d", version/1000, version%1000/10)
		}
	}
	d.lacksForMIG = firstMissing(migFunctions, d.NVML.Extensions().LookupSymbol)
	d.Cards = findCards(d, count)
	d.readTopology()
	return d, nil
}

// Library gives the real file behind one of the driver's libraries. It looks
// anew each time, since the driver may have been upgraded.
func (d *Driver) Library(name string) (string, error) {
	// With no root named, the driver is wherever the loader would find it.
	if d.Root == "/" {
		for _, dir := range filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")) {
			if !filepath.IsAbs(dir) || filepath.Base(dir) == "stubs" || isOurs(dir) {
				continue
			}
			if path, err := filepath.EvalSymlinks(filepath.Join(dir, name)); err == nil {
				return path, nil
			}
		}
	}
	paths, err := lookup.NewLibraryLocator(lookup.WithRoot(d.Root), lookup.WithLogger(Quiet())).Locate(name)
	paths = slices.DeleteFunc(paths, layout.IsSystemLibrary)
	if err != nil || len(paths) == 0 {
		return "", fmt.Errorf("found no %s under %s; install NVIDIA's driver, or name its root with --driver-root", name, d.Root)
	}
	return filepath.EvalSymlinks(paths[0])
}

// isOurs reports whether exec has put a folder on LD_LIBRARY_PATH.
func isOurs(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, "limits"))
	return err == nil || strings.HasSuffix(dir, "/gpu-shared/refuse")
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

// required are the functions that we, or NVIDIA's toolkit for us, call without looking for them first.
const required = `Init ErrorString SystemGetDriverVersion DeviceGetCount DeviceGetHandleByIndex DeviceGetHandleByUUID
	DeviceGetUUID DeviceGetName DeviceGetMinorNumber DeviceGetPciInfo DeviceGetMemoryInfo DeviceGetComputeMode`

// firstMissing gives the first of some functions, named without their "nvml", of which a library has no version.
func firstMissing(functions string, lookup func(symbol string) error) string {
	for name := range strings.FieldsSeq(functions) {
		if name = "nvml" + name; lookup(name) != nil && lookup(name+"_v2") != nil && lookup(name+"_v3") != nil {
			return name
		}
	}
	return ""
}

func checkLibrary(path string) error {
	library := dl.New(path, dl.RTLD_LAZY)
	if err := library.Open(); err != nil {
		return fmt.Errorf("loading NVML: %w; install NVIDIA's driver again", err)
	}
	defer func() { _ = library.Close() }()
	if name := firstMissing(required, library.Lookup); name != "" {
		return fmt.Errorf("%s has no %s; install a newer NVIDIA driver", path, name)
	}
	return nil
}

// blindness says why a driver's lists of processes are of no use, or gives nil.
func blindness(version string, inHostNamespace bool) error {
	var major, minor int
	_, _ = fmt.Sscanf(version, "%d.%d", &major, &minor) // an odd version counts as old
	switch {
	case major == 535 && minor >= 43 && minor <= 86:
		// Its records have 32 bytes, and would run over the end of a buffer made for 24.
		return BlindError(fmt.Sprintf("driver %s, like all from 535.43 to 535.86, lists processes in a format of its own", version))
	case !inHostNamespace && (major < 535 || major == 535 && minor < 113):
		return BlindError(fmt.Sprintf("driver %s gives the host's pids, and gpu-shared runs in another pid namespace", version))
	default:
		return nil
	}
}
