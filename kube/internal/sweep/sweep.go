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

// Holdings are shares of one kind, and the names of CDI devices.
type Holdings struct {
	Shares  []share.Share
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

	// Booking is read-locked from seeing that a pod wants a share, until the share and its
	// CDI device exist. A grant may wait for room, so bookings must not wait for each other.
	Booking sync.RWMutex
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
	// Most sweeps find nothing, and need not hold up a booking.
	if unused, err := s.find(ctx); err != nil || len(unused.Shares)+len(unused.Devices) == 0 {
		return err
	}
	s.Booking.Lock()
	defer s.Booking.Unlock()
	unused, err := s.find(ctx)
	if err != nil {
		return err
	}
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
	left, errLeft := s.shares(ctx)
	for _, old := range unused.Shares {
		if errLeft == nil && !slices.ContainsFunc(left, func(kept share.Share) bool { return kept.ID == old.ID }) {
			s.Log.Infof("%v is no longer in use on this node, and its share has ended", old.Owner)
		}
	}
	return errors.Join(err, errLeft)
}

func (s *Sweeper) find(ctx context.Context) (Holdings, error) {
	devices, errDevices := s.Devices.List()
	shares, errShares := s.shares(ctx)
	if err := errors.Join(errDevices, errShares); err != nil {
		return Holdings{}, err
	}
	return s.Unused(ctx, Holdings{Shares: shares, Devices: devices})
}

func (s *Sweeper) shares(ctx context.Context) (shares []share.Share, err error) {
	status, err := s.Daemon.Status(ctx)
	for _, held := range status.Shares {
		if Holds(held, s.Kind) {
			shares = append(shares, held.Share)
		}
	}
	return shares, err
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
