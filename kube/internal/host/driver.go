package host

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/retry"
)

// driverRoots are the GPU Operator's, GKE's, and the node's own.
var driverRoots = []string{"/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/"}

// awaitDriver gives the root of the driver, which another pod may still be installing:
// the one named, or else the first of the usual ones that has it.
func awaitDriver(ctx context.Context, named string, log logrus.FieldLogger) (string, error) {
	roots := driverRoots
	if named != "" {
		roots = []string{named}
	}
	var i int
	found := func() bool {
		i = slices.IndexFunc(roots, hasDriver)
		return i >= 0
	}
	if !found() {
		log.WithField("under", strings.Join(roots, " or ")).Info("waiting for NVIDIA's driver")
		retry.Until(ctx, time.Second, found)
	}
	if err := ctx.Err(); err != nil {
		return "", err
	}
	return roots[i], nil
}

// hasDriver reports whether a root has the driver's libraries, and its module is loaded.
func hasDriver(root string) bool {
	quiet := logrus.New()
	quiet.SetOutput(io.Discard)
	libraries := lookup.NewLibraryLocator(lookup.WithRoot(root), lookup.WithLogger(quiet))
	for _, name := range []string{"libnvidia-ml.so.1", "libcuda.so.1"} {
		if paths, err := libraries.Locate(name); err != nil || len(paths) == 0 {
			return false
		}
	}
	return slices.ContainsFunc([]string{"/proc/driver/nvidia/version", filepath.Join(root, "dev", "nvidiactl")}, func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	})
}
