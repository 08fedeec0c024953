package main

import (
	"context"
	"fmt"
	"os"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/kube"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// prefixVariable is set in the chart's privileged pod.
const prefixVariable = "NODE_PREFIX"

// runAsCommand is this program under the name gpu-shared, for `kubectl exec`. The real one needs the node's libc and files.
func runAsCommand(ctx context.Context, args []string) (status int, err error) {
	if prefix := os.Getenv(prefixVariable); prefix != "" {
		return 1, kube.HostCommand(prefix, args)
	}
	output, err := client.New(layout.StateDir()).Command(ctx, args)
	fmt.Print(output.Stdout)
	fmt.Fprint(os.Stderr, output.Stderr)
	return output.Status, err
}
