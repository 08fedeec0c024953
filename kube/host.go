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

// ProbeHost checks such a pod for kubelet: whether it is ready, or else whether it is alive.
func ProbeHost(ctx context.Context, config string, ready bool) error {
	return host.Probe(ctx, config, ready)
}

// HostCommand replaces this process, in such a pod, with the node's gpu-shared.
func HostCommand(prefix string, args []string) error {
	return host.Command(prefix, args)
}
