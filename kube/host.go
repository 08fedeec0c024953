package kube

import (
	"context"

	"gpu-shared.io/gpu-shared/kube/internal/host"
)

// HostOptions say what Host installs, and where.
type HostOptions = host.Options

// Host installs gpu-shared on the node of a privileged pod, and replaces this process with the daemon.
func Host(ctx context.Context, o HostOptions) error {
	return host.Run(ctx, o)
}
