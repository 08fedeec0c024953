// Package kube offers a node's cards to Kubernetes.
package kube

import (
	"context"
	"fmt"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/allocator"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/plugin"
	"gpu-shared.io/gpu-shared/kube/internal/report"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// Options say where the node's things are.
type Options struct {
	Config   string
	StateDir string
	NodeName string
	// Kubeconfig is empty in a pod, which has a service account.
	Kubeconfig string
	KubeletDir string
	PluginDir  string
	CDIDir     string
	Log        logrus.FieldLogger
}

// Run serves kubelet until ctx ends. The shares that it has booked outlive it.
func Run(ctx context.Context, o Options) error {
	settings, err := config.Load(o.Config)
	if err != nil {
		return err
	}
	api, err := connect(o.Kubeconfig)
	if err != nil {
		return err
	}
	// The plugins still need to see the pods while they stop.
	watching, stopWatching := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWatching()
	node, err := cluster.Watch(watching, api.CoreV1(), o.NodeName, o.Log)
	if err != nil {
		return err
	}
	daemon := client.New(o.StateDir)
	allocations := allocator.New(allocator.Options{Config: settings, Node: node, Daemon: daemon, PluginDir: o.PluginDir, CDIDir: o.CDIDir, Log: o.Log})

	parts, ctx := errgroup.WithContext(ctx)
	go report.Labels(ctx, settings, node, daemon, o.Log)
	go report.Events(ctx, node, daemon)
	// Also where nothing is offered now, as pods may be left from when it was.
	parts.Go(func() error { allocations.Sweep(ctx); return nil })
	if settings.KubeletAllocates() {
		parts.Go(func() error { return allocations.ServeShim(ctx, o.StateDir) })
	} else {
		o.Log.Infof("%s offers no card to Kubernetes, so this program only labels the node and reports kills; to change that, set offer under [kubernetes]", o.Config)
	}
	for resource := range settings.Resources() {
		p := &plugin.Plugin{
			Resource: resource, Config: settings, Node: node, Daemon: daemon, Allocator: allocations,
			PluginDir: o.PluginDir, KubeletDir: o.KubeletDir, Log: o.Log.WithField("resource", resource),
		}
		parts.Go(func() error { return p.Run(ctx) })
	}
	if settings.Offers(config.OfferDRA) {
		parts.Go(func() error { return runDRA(ctx, o, settings, api, node, daemon) })
	}
	return parts.Wait()
}

func connect(kubeconfig string) (kubernetes.Interface, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	rest, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("finding the cluster: %w; run this in a pod with a service account, or give --kubeconfig", err)
	}
	rest.QPS, rest.Burst = 50, 100 // kubelet's own
	return kubernetes.NewForConfig(rest)
}
