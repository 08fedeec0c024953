package host

import (
	"cmp"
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

// findDriver gives the root of the driver: the one named, or else the first of the usual ones that has it.
func findDriver(named string) (root string, found bool) {
	if named != "" {
		return named, hasDriver(named)
	}
	if i := slices.IndexFunc(driverRoots, hasDriver); i >= 0 {
		return driverRoots[i], true
	}
	return "", false
}

// awaitDriver is findDriver for one that another pod may still be installing.
func awaitDriver(ctx context.Context, named string, log logrus.FieldLogger) (string, error) {
	root, found := findDriver(named)
	if !found {
		log.WithField("under", cmp.Or(named, strings.Join(driverRoots, " or "))).Info("waiting for NVIDIA's driver")
		retry.Until(ctx, time.Second, func() bool { root, found = findDriver(named); return found })
	}
	return root, ctx.Err()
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
