// Package allocator turns what kubelet allocates to containers into shares.
//
// A unit of a resource belongs to no card. kubelet only counts units, and fails a
// pod for good if Allocate is slow or returns an error. So the card is chosen in
// PreStartContainer, which kubelet calls again after an error.
//
// The package keeps no record of its own: kubelet's checkpoint says which container
// has which units, and the daemon says what is booked and who waits.
package allocator

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cdispec"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
	"gpu-shared.io/gpu-shared/kube/internal/sweep"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// waitFor is how long a call waits for room. kubelet gives up after 30 s, and
	// after any failure leaves the pod alone for 10 s or more.
	waitFor    = 20 * time.Second
	retryEvery = 200 * time.Millisecond
	// holdFor is how long a pod waits for the cards that the scheduler chose, before it takes any that has room.
	holdFor = 5 * time.Second
)

// ErrUnknown means that kubelet's checkpoint names no live pod for a call.
var ErrUnknown = errors.New("the pod that kubelet is starting is not yet known to gpu-shared-kubelet; if this lasts, check that it reaches the API server")

// Options say where the node's things are.
type Options struct {
	Config    config.Config
	Node      *cluster.Node
	Daemon    *client.Client
	PluginDir string
	CDIDir    string
	// NRI means that we see each pod's containers, under any runtime class.
	NRI bool
	Log logrus.FieldLogger
}

// Allocator books and releases the shares of a node's allocations.
type Allocator struct {
	Options
	devices cdispec.Devices
	sweeper *sweep.Sweeper
	cards   atomic.Pointer[[]client.GPUStatus]
}

// New gives an allocator, whose Sweep must be run.
func New(o Options) *Allocator {
	// kubelet's checkpoint holds the class in the names of running pods' devices, so it cannot change.
	a := &Allocator{Options: o, devices: cdispec.Devices{Dir: o.CDIDir, Class: "allotment"}}
	a.sweeper = &sweep.Sweeper{Kind: share.KindAllotment, Devices: a.devices, Daemon: o.Daemon, Log: o.Log, Unused: a.unused}
	return a
}

// Sweep releases the shares of pods that have ended, and the places in the queue of those that will not start, until ctx ends.
func (a *Allocator) Sweep(ctx context.Context) {
	a.sweeper.Run(ctx, 2*time.Second, a.Node.PodsChanged)
}

func (a *Allocator) unused(_ context.Context, all sweep.Holdings) (sweep.Holdings, error) {
	if !a.Node.Synced() {
		return sweep.Holdings{}, nil
	}
	entries, err := readCheckpoint(a.PluginDir, a.devices)
	all.Devices = slices.DeleteFunc(all.Devices, func(device string) bool {
		return slices.ContainsFunc(entries, func(e entry) bool { return e.device == device && a.Node.LivePod(e.podUID) != nil })
	})
	all.Shares = slices.DeleteFunc(all.Shares, func(s share.Share) bool { return a.podOf(s.Owner) != nil })
	all.Waiters = slices.DeleteFunc(all.Waiters, func(w client.Waiter) bool { return !leaving(a.podOf(w.Owner)) })
	return all, err
}

// podOf gives the pod of an allotment, or nil if it will run nothing more.
func (a *Allocator) podOf(owner share.Owner) *core.Pod {
	uid, _, _ := strings.Cut(owner.ID, "/")
	return a.Node.LivePod(uid)
}

func leaving(pod *core.Pod) bool {
	return pod == nil || pod.DeletionTimestamp != nil
}

// NewDeviceName gives the name of a CDI device that Prepare will make. Each
// container gets its own, so that none can start on another's share.
func (a *Allocator) NewDeviceName() string {
	return a.devices.Qualified(rand.Text())
}

// InUse gives the units of a resource that kubelet has handed out.
func (a *Allocator) InUse(resource string) map[string]bool {
	entries, _ := readCheckpoint(a.PluginDir, a.devices) // Prepare reports it
	used := map[string]bool{}
	for _, e := range entries {
		for _, unit := range e.units {
			used[unit] = used[unit] || e.resource == resource
		}
	}
	return used
}

// Prepare books the share of the container that has these units, and makes its CDI device.
func (a *Allocator) Prepare(ctx context.Context, resource string, units []string) error {
	units = slices.Sorted(slices.Values(units))
	return a.prepare(ctx, nil, func(entries []entry) (job, error) {
		i := slices.IndexFunc(entries, func(e entry) bool { return e.resource == resource && slices.Equal(e.units, units) })
		if i < 0 {
			return job{}, ErrUnknown
		}
		if entries[i].device == "" { // another device plugin admitted this pod
			return job{}, nil
		}
		j, err := a.jobFor(entries[i].podUID, entries)
		if err != nil {
			return j, err
		}
		if i = slices.IndexFunc(j.allocations, func(alloc deviceAllocation) bool { return alloc.is(resource, units) }); i < 0 {
			return j, ErrUnknown
		}
		j.due = &j.allocations[i]
		return j, nil
	})
}

// job is a pod, with the allocation that is to be booked now, if any.
type job struct {
	plan
	pod *core.Pod
	due *deviceAllocation
}

func (a *Allocator) jobFor(uid string, entries []entry) (j job, err error) {
	if j.pod = a.Node.LivePod(uid); j.pod == nil {
		return j, ErrUnknown
	}
	j.plan, err = planFor(j.pod, uid, entries, a.NRI)
	return j, err
}

// prepare does the job that find gives. It tries again for a while after an error that may pass, and tells waiting of each, if that is not nil.
func (a *Allocator) prepare(ctx context.Context, waiting func(error), find func([]entry) (job, error)) (err error) {
	var j job
	warned := false
	retry.For(ctx, waitFor, retryEvery, func() bool {
		j, err = a.attempt(ctx, find)
		noRoom := client.CodeOf(err) == client.CodeNoRoom
		if noRoom {
			err = fmt.Errorf("waiting for its turn on the node: %w", err)
		}
		if j.pod != nil && j.pod.DeletionTimestamp != nil {
			return true
		}
		if waiting != nil && (noRoom || sweep.Unavailable(err)) {
			waiting(err)
		}
		if noRoom && !warned {
			warned = a.Node.WarnPod(ctx, j.pod, cluster.Warning{Reason: "WaitingForGPU", Message: err.Error()}) == nil
		}
		return !noRoom && !errors.Is(err, ErrUnknown) && !sweep.Unavailable(err)
	})
	if err != nil {
		return err
	}
	for _, note := range j.notes {
		_ = a.Node.WarnPod(ctx, j.pod, cluster.Warning{Reason: "GPURequestIgnored", Message: note}) // it is logged
	}
	return nil
}

// attempt needs no lock against the sweep: a pod that has ended never starts again, and the next sweep takes what was booked for it.
func (a *Allocator) attempt(ctx context.Context, find func([]entry) (job, error)) (job, error) {
	entries, err := readCheckpoint(a.PluginDir, a.devices)
	if err != nil {
		return job{}, err
	}
	j, err := find(entries)
	if err != nil || j.due == nil {
		return j, err
	}
	status, err := a.Daemon.Status(ctx)
	if err != nil {
		return j, err
	}
	request, notes, err := j.due.On(a.Config, status.GPUs)
	if err != nil {
		return j, err
	}
	j.notes = append(j.notes, notes...)
	for _, alloc := range j.allocations {
		if alloc.owner != j.due.owner && alloc.overlaps(*j.due) { // an init container that has finished
			if err := a.release(ctx, alloc, status); err != nil {
				return j, err
			}
		}
	}
	request.Devices = j.assigned(request, status)
	ask := client.Ask{
		Owner: j.due.owner, Request: request, Namespace: j.pod.Namespace, Pod: j.pod.Name,
		PriorityClass: j.pod.Spec.PriorityClassName, PodPriority: offer.PriorityOf(j.pod), Existing: leaving(j.pod),
	}
	if len(j.annotations.Containers) == 0 {
		ask.Container = j.due.Container
	}
	grant, err := a.Daemon.Grant(ctx, ask)
	for _, device := range j.due.devices {
		if err == nil {
			err = a.devices.Write(device, grant.Edits, j.due.Variables)
		}
	}
	return j, err
}

// assigned narrows a request's devices to the cards that our scheduler chose, unless they are not to be had.
func (j job) assigned(r share.Request, status client.Status) []string {
	cards := offer.OfPod(j.pod)
	if cards == nil || slices.ContainsFunc(status.Queue, func(w client.Waiter) bool { return w.Owner.ID == j.due.owner.ID && time.Since(w.Since) > holdFor }) {
		return r.Devices
	}
	chosen := slices.DeleteFunc(slices.Clone(r.Devices), func(uuid string) bool { return !slices.Contains(cards.Containers[j.due.Container], uuid) })
	if len(chosen) != r.GPUs {
		return r.Devices
	}
	return chosen
}

// release takes the devices away first, so that no container is made for a share that has gone.
func (a *Allocator) release(ctx context.Context, alloc deviceAllocation, status client.Status) error {
	for _, device := range alloc.devices {
		if err := a.devices.Remove(device); err != nil {
			return err
		}
	}
	if s, ok := a.sweeper.ShareOf(status, alloc.owner.ID); ok {
		return a.Daemon.Release(ctx, s.ID)
	}
	return nil
}
