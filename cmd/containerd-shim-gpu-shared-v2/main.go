// containerd-shim-gpu-shared-v2 is containerd's own runc shim, which gives each
// container its share before creating it.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	"github.com/containerd/containerd/v2/pkg/shim"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/runlog"
)

func main() {
	// `start` runs this program again to serve, with arguments of its own but our environment.
	if level, args := runlog.CutFlag(os.Args[1:]); level != "" {
		os.Args = append(os.Args[:1], args...)
		_ = os.Setenv(layout.LogLevelVariable, level) // an argument holds no NUL
	}
	ctx := context.Background()
	runc := manager.NewShimManager("io.containerd.gpu-shared.v2")
	registerTaskService()
	started, err := startForOldDaemon(ctx, runc)
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", runc.Name(), err)
		os.Exit(1)
	}
	if !started {
		shim.RunShim(ctx, runc)
	}
}
