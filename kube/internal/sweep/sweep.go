// Package sweep releases the shares and CDI devices that Kubernetes has finished
// with and has not told us about. kubelet never tells a device plugin that a pod
// has ended, and forgets to unprepare a claim if it loses its checkpoint.
package sweep

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/kube/internal/cdispec"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Holdings are the shares and the places in the queue of one kind of owner, and the names of CDI devices.
type Holdings struct {
	Shares  []share.Share
	Waiters []client.Waiter
	Devices []string
}

// Sweeper looks after the shares of one kind of owner.
type Sweeper struct {
	Kind    share.Kind
	Devices cdispec.Devices
	Daemon  *client.Client
	Log     logrus.FieldLogger
	// Unused picks those of the holdings that no pod will use again.
	Unused func(context.Context, Holdings) (Holdings, error)

	locked sync.Map // has the keys that TryLock gave out
}

// TryLock keeps the sweep and other callers from the share whose owner has that id, and from the device
// of that name, until Unlock. There is no lock for all of them, as one grant may take 20 s.
func (s *Sweeper) TryLock(key string) bool {
	_, taken := s.locked.LoadOrStore(key, nil)
	return !taken
}

// Unlock follows a TryLock that gave true.
func (s *Sweeper) Unlock(key string) {
	s.locked.Delete(key)
}

// Run sweeps once a period, and soon after each value from changed, until ctx ends.
func (s *Sweeper) Run(ctx context.Context, period time.Duration, changed <-chan struct{}) {
	const burst = 50 * time.Millisecond // pods change several times in a row
	for ctx.Err() == nil {
		if err := s.Once(ctx); err != nil && !Unavailable(err) && ctx.Err() == nil {
			s.Log.WithError(err).Error("could not release the shares of pods that have ended; will try again")
		}
		select {
		case <-ctx.Done():
		case <-changed:
			time.Sleep(burst)
		case <-time.After(period):
		}
	}
}

// Once releases what is unused now.
func (s *Sweeper) Once(ctx context.Context) error {
	unused, err := s.find(ctx)
	if err != nil {
		return err
	}
	for _, w := range unused.Waiters {
		err = errors.Join(err, s.Daemon.Release(ctx, w.ID))
	}
	keys := unused.Devices
	for _, old := range unused.Shares {
		keys = append(keys, old.Owner.ID)
	}
	mine := map[string]bool{}
	for _, key := range keys {
		if s.TryLock(key) {
			defer s.Unlock(key)
			mine[key] = true
		}
	}
	if err != nil || len(mine) == 0 {
		return err
	}
	// One of them may have been booked again before it was locked.
	if unused, err = s.find(ctx); err != nil {
		return err
	}
	unused.Devices = slices.DeleteFunc(unused.Devices, func(device string) bool { return !mine[device] })
	unused.Shares = slices.DeleteFunc(unused.Shares, func(old share.Share) bool { return !mine[old.Owner.ID] })
	// Devices go first, so that no container is created for a share that has gone.
	for _, device := range unused.Devices {
		if err := s.Devices.Remove(device); err != nil {
			return err
		}
	}
	for _, old := range unused.Shares {
		err = errors.Join(err, s.Daemon.Release(ctx, old.ID))
	}
	// The daemon keeps a share that still has processes, as after a forced deletion.
	left, errLeft := s.Daemon.Status(ctx)
	for _, old := range unused.Shares {
		if kept, _ := s.ShareOf(left, old.Owner.ID); errLeft == nil && kept.ID != old.ID {
			s.Log.Infof("%v is no longer in use on this node, and its share has ended", old.Owner)
		}
	}
	return errors.Join(err, errLeft)
}

func (s *Sweeper) find(ctx context.Context) (Holdings, error) {
	devices, errDevices := s.Devices.List()
	status, errStatus := s.Daemon.Status(ctx)
	if err := errors.Join(errDevices, errStatus); err != nil {
		return Holdings{}, err
	}
	all := Holdings{Devices: devices}
	for _, found := range status.Shares {
		if Holds(found, s.Kind) {
			all.Shares = append(all.Shares, found.Share)
		}
	}
	all.Waiters = slices.DeleteFunc(status.Queue, func(w client.Waiter) bool { return w.Owner.Kind != s.Kind })
	return s.Unused(ctx, all)
}

// ShareOf gives the share that the owner with that id still has.
func (s *Sweeper) ShareOf(status client.Status, id string) (share.Share, bool) {
	for _, found := range status.Shares {
		if Holds(found, s.Kind) && found.Owner.ID == id {
			return found.Share, true
		}
	}
	return share.Share{}, false
}

// Holds reports whether an owner of that kind still has the share. One that is
// draining has been released, and the daemon ends it by itself.
func Holds(s client.ShareStatus, kind share.Kind) bool {
	return s.Owner.Kind == kind && s.State != client.StateDraining
}

// Unavailable reports whether the daemon is stopped, or is still waiting for NVIDIA's driver.
func Unavailable(err error) bool {
	return errors.Is(err, client.ErrDown) || client.CodeOf(err) == client.CodeNotReady
}
