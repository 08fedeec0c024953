package kube

import (
	"context"

	"k8s.io/client-go/kubernetes"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/dra"
	"gpu-shared.io/gpu-shared/limiter/client"
)

func runDRA(ctx context.Context, o Options, settings config.Config, api kubernetes.Interface, node *cluster.Node, daemon *client.Client) error {
	return dra.Run(ctx, dra.Options{
		NodeName: o.NodeName, KubeletDir: o.KubeletDir, CDIDir: o.CDIDir,
		Config: settings, API: api, Daemon: daemon, Log: o.Log, LivePod: node.LivePod,
	})
}
