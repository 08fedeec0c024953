// Package dra is the Dynamic Resource Allocation driver gpu-shared.io. It shows
// the scheduler each card, and turns the claims that it allocates into shares.
//
// It keeps no state: a claim's share is the one in the daemon's ledger whose
// owner is the claim's UID, and its CDI device has that name too.
package dra

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cdispec"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/sweep"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	driverName = "gpu-shared.io"

	pollPeriod  = time.Second
	sweepPeriod = time.Minute
	// daemonGrace is how long the daemon may be down, as for a restart, before
	// pods fail to start and its cards count as unhealthy. Kubelet gives a call 45 s.
	daemonGrace = 20 * time.Second
)

// Options are what the driver works with.
type Options struct {
	Node       *cluster.Node
	KubeletDir string
	CDIDir     string
	Config     config.Config
	API        kubernetes.Interface
	Daemon     *client.Client
	Log        logrus.FieldLogger
}

type driver struct {
	Options
	cdi     cdispec.Devices
	fail    context.CancelCauseFunc
	sweeper *sweep.Sweeper
}

// needed reports whether cards are offered through DRA, or claims are left from when they were.
// kubelet cannot finish deleting their pods without the driver.
func (d *driver) needed(ctx context.Context) (needed bool) {
	devices, _ := d.cdi.List() // the shares tell too
	if d.Config.Offers(config.OfferDRA) || len(devices) > 0 {
		return true
	}
	retry.Until(ctx, pollPeriod, func() bool {
		status, err := d.Daemon.Status(ctx)
		needed = slices.ContainsFunc(status.Shares, func(s client.ShareStatus) bool { return sweep.Holds(s, share.KindClaim) })
		return err == nil
	})
	return needed
}

// Run serves kubelet and keeps the node's slices current, until ctx ends. It returns at once on a node that has no use for DRA.
func Run(ctx context.Context, o Options) error {
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	d := &driver{Options: o, cdi: cdispec.Devices{Dir: o.CDIDir, Class: "claim"}, fail: fail}
	d.sweeper = &sweep.Sweeper{Kind: share.KindClaim, Devices: d.cdi, Daemon: o.Daemon, Log: o.Log, Unused: d.unused}
	if !d.needed(ctx) {
		return nil
	}

	sockets := filepath.Join(o.KubeletDir, "plugins", driverName)
	if err := os.MkdirAll(sockets, 0o700); err != nil && o.Config.Offers(config.OfferDRA) {
		return err
	} else if err != nil {
		o.Log.WithError(err).Warn("pods with claims are left, and cannot finish terminating without the DRA driver; keep the chart's dra.enabled until they have gone")
		d.sweep(running)
		return nil
	}
	helper, err := kubeletplugin.Start(
		running, d,
		kubeletplugin.DriverName(driverName),
		kubeletplugin.KubeClient(o.API),
		kubeletplugin.PluginDataDirectoryPath(sockets),
		kubeletplugin.RegistrarDirectoryPath(filepath.Join(o.KubeletDir, "plugins_registry")),
		kubeletplugin.Serialize(false),
		kubeletplugin.HealthService(false),
	)
	if err != nil {
		return fmt.Errorf("starting the DRA driver: %w; check that --kubelet-dir is kubelet's --root-dir", err)
	}
	defer helper.Stop()

	go d.sweep(running)
	p := &publisher{Options: o, fail: fail}
	wait.UntilWithContext(running, p.poll, pollPeriod)
	if ctx.Err() != nil {
		return nil // It was asked to stop.
	}
	return context.Cause(running)
}

// HandleError implements kubeletplugin.DRAPlugin.
func (d *driver) HandleError(_ context.Context, err error, message string) {
	if errors.Is(err, kubeletplugin.ErrRecoverable) {
		d.Log.WithError(err).Error(message)
	} else {
		d.fail(fmt.Errorf("%s: %w", message, err))
	}
}

// WatchHealthStatus implements kubeletplugin.DRAPlugin. Health is in the slices.
func (*driver) WatchHealthStatus(context.Context, chan<- kubeletplugin.DeviceHealthReport) error {
	return kubeletplugin.ErrHealthNotSupported
}
