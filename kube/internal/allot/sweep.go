package allot

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Sweep releases what ended pods held, until ctx ends. kubelet never tells a plugin of that.
func (a *Allotter) Sweep(ctx context.Context) {
	const every = 2 * time.Second
	for ctx.Err() == nil {
		if err := a.sweep(ctx); err != nil && !errors.Is(err, client.ErrDown) && ctx.Err() == nil {
			a.Log.WithError(err).Error("what ended pods held is not released yet")
		}
		select {
		case <-ctx.Done():
		case <-a.Node.PodsChanged:
			time.Sleep(retryEvery / 4) // changes come in bursts
		case <-time.After(every):
		}
	}
}

func (a *Allotter) sweep(ctx context.Context) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.Node.Synced() {
		return nil
	}
	entries, errEntries := readCheckpoint(a.PluginDir, a.devices)
	devices, errDevices := a.devices.List()
	if err := errors.Join(errEntries, errDevices); err != nil {
		return err
	}
	for _, device := range devices {
		if !slices.ContainsFunc(entries, func(e entry) bool { return e.device == device && a.Node.LivePod(e.podUID) != nil }) {
			if err := a.devices.Remove(device); err != nil {
				return err
			}
		}
	}
	status, err := a.Daemon.Status(ctx)
	for _, s := range status.Shares {
		// The daemon keeps a share that still has processes, as after a forced deletion.
		if uid, _, _ := strings.Cut(s.Owner.ID, "/"); s.Owner.Kind == share.KindAllotment && a.Node.LivePod(uid) == nil {
			err = errors.Join(err, a.Daemon.Release(ctx, s.ID))
		}
	}
	return err
}
