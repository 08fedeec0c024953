// containerd-shim-gpu-shared-v2 is containerd's own runc shim, which gives each
// container its share before creating it.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	"github.com/containerd/containerd/v2/pkg/shim"
)

func main() {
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
