// Package allot turns what kubelet allots to containers into shares.
//
// A unit of a resource belongs to no card. kubelet only counts units, and must
// be answered at once and for good. The card is chosen when the container is
// about to start, where a refusal is tried again.
//
// It keeps no record of its own: kubelet's checkpoint says who has what, and the
// daemon's ledger what is booked.
package allot

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/cdispec"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// holdFor is how long a call waits for room. kubelet gives up after 30 s, and
	// after any failure leaves the pod alone for 10 s or more.
	holdFor    = 20 * time.Second
	retryEvery = 200 * time.Millisecond
)

// ErrUnknown means that kubelet's checkpoint names no live pod for a call.
var ErrUnknown = errors.New("no running pod is on record for this allotment yet; check that gpu-shared-kubelet reaches the API server")

// Options say where the node's things are.
type Options struct {
	Config    config.Config
	Node      *cluster.Node
	Daemon    *client.Client
	PluginDir string
	CDIDir    string
	Log       logrus.FieldLogger
}

// Allotter books and releases the shares of a node's allotments.
type Allotter struct {
	Options
	devices cdispec.Devices

	// mu is held from seeing that a pod lives or has ended, until its shares and devices agree.
	mu      sync.Mutex
	waiting queue // guarded by mu
}

// New gives an allotter, whose Sweep must be run.
func New(o Options) *Allotter {
	return &Allotter{Options: o, devices: cdispec.Devices{Dir: o.CDIDir, Class: "allotment"}}
}

// Promise gives the name of a CDI device that Prepare will make. No two
// containers get the same, so that none can start on another's share.
func (a *Allotter) Promise() string {
	return a.devices.Qualified(rand.Text())
}

// InUse gives the units of a resource that kubelet has handed out.
func (a *Allotter) InUse(resource string) map[string]bool {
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
func (a *Allotter) Prepare(ctx context.Context, resource string, units []string) error {
	units = slices.Sorted(slices.Values(units))
	return a.hold(ctx, func(entries []entry) (job, error) {
		i := slices.IndexFunc(entries, func(e entry) bool { return e.resource == resource && slices.Equal(e.units, units) })
		if i < 0 {
			return job{}, ErrUnknown
		}
		if entries[i].device == "" { // a pod from the days of another plugin
			return job{}, nil
		}
		j, err := a.jobFor(entries[i].podUID, entries)
		if err != nil {
			return j, err
		}
		if i = slices.IndexFunc(j.lots, func(l lot) bool { return l.is(resource, units) }); i < 0 {
			return j, ErrUnknown
		}
		j.due = &j.lots[i]
		return j, nil
	})
}

// job is a pod, with the lot that is to be booked now, if any.
type job struct {
	plan
	pod *core.Pod
	due *lot
}

func (a *Allotter) jobFor(uid string, entries []entry) (j job, err error) {
	if j.pod = a.Node.LivePod(uid); j.pod == nil {
		return j, ErrUnknown
	}
	j.plan, err = planFor(j.pod, uid, entries)
	return j, err
}

// hold does the job that find gives, and for a while tries again at what may yet succeed.
func (a *Allotter) hold(ctx context.Context, find func([]entry) (job, error)) error {
	told := false
	for start := time.Now(); ; {
		j, err := a.attempt(ctx, find)
		if err == nil {
			for _, note := range j.notes {
				_ = a.Node.WarnPod(ctx, j.pod, cluster.Warning{Reason: "GPURequestIgnored", Message: note}) // it is logged
			}
			return nil
		}
		noRoom := client.CodeOf(err) == client.CodeNoRoom
		if noRoom {
			err = fmt.Errorf("waiting for room on a GPU, as the scheduler sees only the node's sum: %w", err)
		}
		mayPass := noRoom || errors.Is(err, ErrUnknown) || errors.Is(err, client.ErrDown)
		if !mayPass || time.Since(start) > holdFor || j.pod != nil && j.pod.DeletionTimestamp != nil {
			return err
		}
		if noRoom && !told {
			told = a.Node.WarnPod(ctx, j.pod, cluster.Warning{Reason: "WaitingForGPU", Message: err.Error()}) == nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(retryEvery):
		}
	}
}

func (a *Allotter) attempt(ctx context.Context, find func([]entry) (job, error)) (job, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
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
	request, notes, err := requestFor(a.Config, *j.due, status.GPUs)
	if err != nil {
		return j, err
	}
	j.notes = append(j.notes, notes...)
	for _, l := range j.lots {
		if l.owner != j.due.owner && l.overlaps(*j.due) { // its containers have had their turn
			if err := a.release(ctx, l, status); err != nil {
				return j, err
			}
		}
	}
	grant, err := a.book(ctx, client.Ask{Owner: j.due.owner, Request: request}, status.GPUs)
	for _, device := range j.due.devices {
		if err == nil {
			err = a.devices.Write(device, grant.Edits)
		}
	}
	return j, err
}

// book stays off the card that an earlier lot is waiting for, if it can. It needs a.mu.
func (a *Allotter) book(ctx context.Context, ask client.Ask, cards []client.GPUStatus) (grant client.Grant, err error) {
	aside, awaited := ask, a.waiting.awaited(ask.Owner, cards, time.Now())
	aside.Request.Devices = slices.DeleteFunc(slices.Clone(ask.Request.Devices), func(uuid string) bool { return slices.Contains(awaited, uuid) })
	tryAside := len(awaited) > 0 && len(aside.Request.Devices) >= ask.Request.GPUs
	if tryAside {
		grant, err = a.Daemon.Grant(ctx, aside)
	}
	if !tryAside || err != nil {
		grant, err = a.Daemon.Grant(ctx, ask)
	}
	a.waiting.note(ask, client.CodeOf(err) == client.CodeNoRoom, time.Now())
	return grant, err
}

// release takes the devices away first, so that no container is made for a share that has gone.
func (a *Allotter) release(ctx context.Context, l lot, status client.Status) error {
	for _, device := range l.devices {
		if err := a.devices.Remove(device); err != nil {
			return err
		}
	}
	for _, s := range status.Shares {
		if s.Owner.Kind == share.KindAllotment && s.Owner.ID == l.owner.ID {
			return a.Daemon.Release(ctx, s.ID)
		}
	}
	return nil
}
