// Package nri gives pods their shares through the runtime's Node Resource Interface, with the same edit as the shim's.
package nri

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/shim"
)

const (
	// index comes late, so that we see the GPUs that other plugins give.
	index = "90"
	// keepFor is how long a booking waits for kubelet's next try at its container.
	keepFor = time.Minute
)

// Plugin is one node's.
type Plugin struct {
	Socket  string
	Node    shim.Node
	Cluster *cluster.Node
	// Reserve books the shares of a pod's limits, and fails if the pod must wait. It answers within patience.
	Reserve func(ctx context.Context, podUID string, patience time.Duration) error
	Log     logrus.FieldLogger

	connected atomic.Bool
	timeout   atomic.Int64 // the runtime's for one call, as a time.Duration
	bookings  sync.Map     // of *booking, by shim.Member.Key
}

type booking struct {
	done chan struct{}
	// The rest is set before done is closed.
	adjust *api.ContainerAdjustment
	err    error
}

// Connected reports whether the runtime now calls us.
func (p *Plugin) Connected() bool {
	return p.connected.Load()
}

// Start keeps the plugin connected, through restarts of the runtime, until ctx ends.
func (p *Plugin) Start(ctx context.Context) error {
	lock, err := os.OpenFile(layout.NRILock(p.Node.StateDir), os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	go p.run(ctx, lock)
	return nil
}

func (p *Plugin) run(ctx context.Context, lock *os.File) {
	defer lock.Close()
	var warned time.Time
	// Containers pass unseen while we are away, so the pause is short.
	retry.Until(ctx, 100*time.Millisecond, func() bool {
		if err := p.serve(ctx, int(lock.Fd())); err != nil && ctx.Err() == nil && time.Since(warned) > 10*time.Minute {
			warned = time.Now()
			go func() {
				_ = p.Cluster.WarnNode(ctx, cluster.Warning{Reason: "GPUPluginNotConnected", Time: time.Now(), Message: fmt.Sprintf( // it is logged
					"gpu-shared cannot register with the runtime's NRI (%v), so pods' requests are not seen. Turn NRI on in the runtime, or set the chart's nri.socket", err,
				)})
			}()
		}
		return false
	})
}

// serve returns when the connection ends, with an error if it was never made.
func (p *Plugin) serve(ctx context.Context, lock int) error {
	if _, err := os.Stat(p.Socket); err != nil {
		return err
	}
	open, closed := context.WithCancel(ctx)
	defer closed()
	runtime, err := stub.New(p, stub.WithPluginName(layout.NRIPlugin), stub.WithPluginIdx(index), stub.WithSocketPath(p.Socket),
		stub.WithOnClose(closed), stub.WithLogger(quiet{}))
	if err != nil {
		return err
	}
	p.timeout.Store(int64(api.DefaultPluginRequestTimeout))
	if err := runtime.Start(open); err != nil {
		return err
	}
	defer runtime.Stop()
	if timeout := runtime.RequestTimeout(); timeout > 0 {
		p.timeout.Store(int64(timeout))
	}
	p.Log.Info("registered with the runtime's NRI")
	p.connected.Store(true)
	_ = unix.Flock(lock, unix.LOCK_SH) // only doctor reads it
	<-open.Done()
	_ = unix.Flock(lock, unix.LOCK_UN)
	p.connected.Store(false)
	return nil
}

// RunPodSandbox implements stub.RunPodInterface.
//
// A pod whose sandbox is refused stays ContainerCreating, which pipeline engines take for waiting. One whose
// container is refused shows CreateContainerConfigError, for which Tekton and Flyte fail the step.
func (p *Plugin) RunPodSandbox(ctx context.Context, pod *api.PodSandbox) error {
	if err := p.Reserve(ctx, pod.GetUid(), time.Duration(p.timeout.Load())/2); err != nil {
		return errors.New("gpu-shared: " + err.Error())
	}
	return nil
}

// CreateContainer implements stub.CreateContainerInterface.
//
// A runtime drops a plugin that answers late, and then starts the container as it is. So a slow
// booking, as of a partition, is refused in time, and goes on. kubelet's next try gets its result.
func (p *Plugin) CreateContainer(ctx context.Context, pod *api.PodSandbox, container *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	member := memberOf(pod, container)
	b := p.book(context.WithoutCancel(ctx), member, memberOf(pod, container).Spec)
	select {
	case <-b.done:
		p.bookings.CompareAndDelete(member.Key(), b)
	case <-time.After(time.Duration(p.timeout.Load()) / 2):
		return nil, nil, errors.New("gpu-shared: the container's share is not ready yet; kubelet tries again, and if this lasts, run `gpu-shared doctor`")
	}
	if b.err != nil {
		return nil, nil, errors.New("gpu-shared: " + b.err.Error()) // as text, or a time-out of ours would pass for the runtime's
	}
	return b.adjust, nil, nil
}

// book starts to edit a container's spec, unless an earlier try has. before is a copy of that spec.
func (p *Plugin) book(ctx context.Context, member shim.Member, before *specs.Spec) *booking {
	b := &booking{done: make(chan struct{})}
	if earlier, found := p.bookings.LoadOrStore(member.Key(), b); found {
		return earlier.(*booking)
	}
	go func() {
		changed, undo, err := p.Node.EditMember(ctx, member)
		if b.err = err; changed {
			b.adjust = adjustment(before, member.Spec)
		}
		close(b.done)
		time.AfterFunc(keepFor, func() {
			if p.bookings.CompareAndDelete(member.Key(), b) {
				undo()
			}
		})
	}()
	return b
}

// quiet drops the library's log. It has lines for each try at connecting, and we report the errors ourselves.
type quiet struct{}

func (quiet) Debugf(context.Context, string, ...any) {}
func (quiet) Infof(context.Context, string, ...any)  {}
func (quiet) Warnf(context.Context, string, ...any)  {}
func (quiet) Errorf(context.Context, string, ...any) {}
