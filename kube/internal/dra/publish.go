package dra

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// resyncDelay is how long slices that someone else changed stay so. Kubelet
// deletes them each time it starts, and the library's own delay is 30 s.
const resyncDelay = 2 * time.Second

// publisher keeps the node's slices in step with the daemon.
type publisher struct {
	Options
	fail context.CancelCauseFunc
	// noCounters is set once the API server has dropped a slice's counters.
	noCounters atomic.Bool

	status     client.Status
	statusTime time.Time
	minor      uint // of the cluster's version
	minorTime  time.Time
	lastError  string

	// controller starts with the first slices, so that a restart withdraws none.
	controller *resourceslice.Controller
	published  []resourceslice.Slice
}

func (p *publisher) poll(ctx context.Context) {
	// If either fails, the last answer is used.
	err := errors.Join(p.readStatus(ctx), p.readVersion())
	if text := fmt.Sprint(err); text != p.lastError && ctx.Err() == nil {
		p.lastError = text
		if err != nil {
			p.Log.WithError(err).Warn("the node's ResourceSlices may be out of date")
		}
	}
	if p.statusTime.IsZero() || p.minorTime.IsZero() {
		return
	}
	offered := offerOf(p.status, p.Config)
	if p.noCounters.Load() {
		offered.partitioned = nil
	}
	desired := offered.slices(p.minor)
	if equality.Semantic.DeepEqual(desired, p.published) {
		return
	}
	if err := p.publish(ctx, desired); err != nil {
		p.fail(fmt.Errorf("publishing the node's ResourceSlices: %w", err))
	}
}

func (p *publisher) publish(ctx context.Context, desired []resourceslice.Slice) (err error) {
	p.published = desired
	resources := &resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{p.Node.Name: {Slices: desired}}}
	if p.controller != nil {
		p.controller.Update(resources)
		return nil
	}
	p.controller, err = resourceslice.StartController(ctx, resourceslice.Options{
		DriverName: driverName, KubeClient: p.API, Resources: resources,
		Owner:     &resourceslice.Owner{APIVersion: "v1", Kind: "Node", Name: p.Node.Name},
		SyncDelay: new(resyncDelay), ErrorHandler: p.report,
	})
	return err
}

func (p *publisher) readStatus(ctx context.Context) error {
	status, err := p.Daemon.Status(ctx)
	if err == nil {
		p.status, p.statusTime = status, time.Now()
	} else if time.Since(p.statusTime) > daemonGrace {
		for i := range p.status.GPUs {
			p.status.GPUs[i].Healthy = false
		}
	}
	return err
}

// readVersion asks again now and then, since a cluster is upgraded under its nodes.
func (p *publisher) readVersion() error {
	if time.Since(p.minorTime) < time.Minute {
		return nil
	}
	info, err := p.API.Discovery().ServerVersion()
	if err != nil {
		return err
	}
	v, err := version.ParseGeneric(info.GitVersion)
	if err != nil {
		return err
	}
	if v.LessThan(version.MajorMinor(1, firstMinor)) {
		err := fmt.Errorf(`offer = "dra" needs Kubernetes 1.%d or later, and this is %v; offer the cards as "memory-gib" or "slices"`, firstMinor, v)
		p.fail(err)
		return err
	}
	p.minor, p.minorTime = v.Minor(), time.Now()
	return nil
}

// report is told of what the controller could not publish. It tries again by itself.
func (p *publisher) report(_ context.Context, err error, message string) {
	const fix = "; turn it on in kube-apiserver and kube-scheduler, then restart gpu-shared-kubelet"
	dropped, ok := errors.AsType[*resourceslice.DroppedFieldsError](err)
	if !ok {
		p.Log.WithError(err).Error(message)
		return
	}
	gates := dropped.DisabledFeatures()
	if slices.Contains(gates, "DRAPartitionableDevices") {
		// The scheduler would hand out partitions that overlap.
		p.noCounters.Store(true)
		p.Log.Error("cards in MIG mode are not offered, as the feature gate DRAPartitionableDevices is off" + fix)
	}
	if slices.Contains(gates, "DRAConsumableCapacity") {
		p.Log.Error("each claim takes whole cards, as the feature gate DRAConsumableCapacity is off" + fix)
	}
}
