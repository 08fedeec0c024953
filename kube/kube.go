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
	daemon := client.New(o.StateDir)
	parts, ctx := errgroup.WithContext(ctx)
	if settings.Offers(config.OfferDRA) {
		parts.Go(func() error { return runDRA(ctx, o, settings, api, daemon) })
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
