// Package kube offers a node's cards to Kubernetes.
package kube

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/kube/internal/allocator"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/dra"
	"gpu-shared.io/gpu-shared/kube/internal/host"
	"gpu-shared.io/gpu-shared/kube/internal/nri"
	"gpu-shared.io/gpu-shared/kube/internal/plugin"
	"gpu-shared.io/gpu-shared/kube/internal/report"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/shim"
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
	// NRISocket is the runtime's, and HTTPAddress is for probes and metrics. Each is empty if it is not used.
	NRISocket   string
	HTTPAddress string
	Log         logrus.FieldLogger
}

// Run serves kubelet until ctx ends. The shares that it has booked outlive it.
func Run(ctx context.Context, o Options) error {
	settings, err := config.Load(o.Config)
	if err != nil {
		return err
	}
	api, err := connect(o.Kubeconfig, kubeletRate)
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
	allocations := allocator.New(allocator.Options{
		Config: settings, Node: node, Daemon: daemon, PluginDir: o.PluginDir, CDIDir: o.CDIDir, NRI: o.NRISocket != "", Log: o.Log,
	})
	if err := os.MkdirAll(o.StateDir, 0o755); err != nil {
		return err
	}

	// In an upgrade the new pod starts beside the old one. Both serve NRI, so that no container passes
	// unseen, and the second finds the first one's edits. All else waits for the old one to end.
	ready := node.Synced
	if o.NRISocket != "" {
		plugin := &nri.Plugin{Socket: o.NRISocket, Node: shim.Node{Config: o.Config, StateDir: o.StateDir}, Cluster: node, Reserve: allocations.Reserve, Log: o.Log}
		if err := plugin.Start(watching); err != nil {
			return err
		}
		ready = func() bool { return node.Synced() && plugin.Connected() }
	} else {
		_ = os.Remove(layout.NRILock(o.StateDir)) // if it is there, doctor expects the plugin
	}
	if o.HTTPAddress != "" {
		if err := serveHTTP(watching, o.HTTPAddress, layout.Socket(o.StateDir), ready); err != nil {
			return err
		}
	}
	lock, err := host.AwaitLock(ctx, filepath.Join(o.StateDir, "kubelet.lock"), o.Log)
	if err != nil {
		return err
	}
	defer lock.Close()

	parts, ctx := errgroup.WithContext(ctx)
	go report.Labels(ctx, settings, node, daemon, o.Log)
	go report.Offer(ctx, settings, node, daemon, o.Log)
	go report.Events(ctx, node, daemon)
	// Also where nothing is offered now, as pods may be left from when it was.
	parts.Go(func() error { allocations.Sweep(ctx); return nil })
	if settings.KubeletAllocates() {
		parts.Go(func() error { return allocations.ServeShim(ctx, o.StateDir) })
	} else {
		o.Log.Infof("%s offers no card to Kubernetes, so this program only labels the node and reports kills; to change that, set offer under [kubernetes]", o.Config)
	}
	for resource := range settings.Resources() {
		p := &plugin.Plugin{Allocator: allocations, Resource: resource, KubeletDir: o.KubeletDir, Log: o.Log.WithField("resource", resource)}
		parts.Go(func() error { return p.Run(ctx) })
	}
	claims := dra.Options{Node: node, KubeletDir: o.KubeletDir, CDIDir: o.CDIDir, Config: settings, API: api, Daemon: daemon, Log: o.Log}
	parts.Go(func() error { return dra.Run(ctx, claims) })
	err = parts.Wait()
	if err := report.Leave(watching, node); err != nil {
		o.Log.WithError(err).Warn("could not check whether the node's labels are to go")
	}
	return err
}

// Unlabel takes our labels off every node of the cluster.
func Unlabel(ctx context.Context, kubeconfig string) error {
	api, err := connect(kubeconfig, kubeletRate)
	if err != nil {
		return err
	}
	return report.Unlabel(ctx, api.CoreV1().Nodes())
}

// In calls a second.
const kubeletRate, unlimited = 50, -1

func connect(kubeconfig string, rate float32) (kubernetes.Interface, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	rest, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("finding the cluster: %w; run this in a pod with a service account, or give --kubeconfig", err)
	}
	rest.QPS, rest.Burst = rate, 2*kubeletRate
	return kubernetes.NewForConfig(rest)
}
