package kube

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"gpu-shared.io/gpu-shared/kube/internal/scheduler"
)

// SchedulerOptions are the settings of the extender and the webhook.
type SchedulerOptions struct {
	Kubeconfig string
	// Name is that of the kube-scheduler which calls ExtenderAddress.
	Name                            string
	ExtenderAddress, WebhookAddress string
	// CertDir has the webhook's tls.crt and tls.key.
	CertDir string
	// Evict lets a pod that finds no room have pods of lower priority evicted.
	Evict bool
	Log   logrus.FieldLogger
}

// Schedule serves kube-scheduler and the API server until ctx ends. It listens only once it knows the whole cluster.
func Schedule(ctx context.Context, o SchedulerOptions) error {
	api, err := connect(o.Kubeconfig, unlimited) // kube-scheduler sets the pace
	if err != nil {
		return err
	}
	s, err := scheduler.Start(ctx, scheduler.Options{Name: o.Name, Evict: o.Evict, API: api.CoreV1(), Log: o.Log})
	if err != nil {
		return err
	}
	const patience = 15 * time.Second
	extender := &http.Server{Addr: o.ExtenderAddress, Handler: s.Extender(), ReadTimeout: patience}
	webhook := &http.Server{Addr: o.WebhookAddress, Handler: s.Webhook(), ReadTimeout: patience, WriteTimeout: patience}
	servers, serving := errgroup.WithContext(ctx)
	context.AfterFunc(serving, func() { _, _ = extender.Close(), webhook.Close() })
	servers.Go(func() error { return fmt.Errorf("serving kube-scheduler: %w", extender.ListenAndServe()) })
	servers.Go(func() error {
		return fmt.Errorf("serving the webhook: %w", webhook.ListenAndServeTLS(filepath.Join(o.CertDir, "tls.crt"), filepath.Join(o.CertDir, "tls.key")))
	})
	o.Log.Info("scheduling as " + o.Name)
	if err := servers.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// Drained fails while any pod holds a share, or waits for the scheduler of that name.
func Drained(ctx context.Context, kubeconfig, name string) error {
	api, err := connect(kubeconfig, unlimited)
	if err != nil {
		return err
	}
	return scheduler.Drained(ctx, api.CoreV1(), name)
}
