package dra

import (
	"context"
	"fmt"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// PrepareResourceClaims implements kubeletplugin.DRAPlugin.
func (d *driver) PrepareResourceClaims(ctx context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		if err := d.change(ctx, func() error { return d.prepare(ctx, claim) }); err != nil {
			d.Log.WithError(err).WithField("claim", claim.Namespace+"/"+claim.Name).Warn("not prepared")
			results[claim.UID] = kubeletplugin.PrepareResult{Err: err}
			continue
		}
		var devices []kubeletplugin.Device
		for _, result := range resultsOf(claim) {
			devices = append(devices, kubeletplugin.Device{
				Requests: []string{result.Request}, PoolName: result.Pool, DeviceName: result.Device, ShareID: result.ShareID,
				// Kubelet repeats it for each device, and the engine takes it once.
				CDIDeviceIDs: []string{d.cdi.Qualified(string(claim.UID))},
			})
		}
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: devices}
	}
	return results, nil
}

// UnprepareResourceClaims implements kubeletplugin.DRAPlugin.
func (d *driver) UnprepareResourceClaims(ctx context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range claims {
		results[claim.UID] = d.change(ctx, func() error { return d.unprepare(ctx, string(claim.UID)) })
	}
	return results, nil
}

// change runs step under d.claims, and again for as long as the daemon may be
// restarting. Kubelet would try again too, but only a minute later.
func (d *driver) change(ctx context.Context, step func() error) error {
	for start := time.Now(); ; {
		d.claims.Lock()
		err := step()
		d.claims.Unlock()
		if _, again := err.(daemonError); !again || time.Since(start) > daemonGrace { //nolint:errorlint // Never wrapped.
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(daemonGrace / 100):
		}
	}
}

// daemonError is a call that the daemon did not answer.
type daemonError struct{ error }

func fromDaemon(err error) error {
	if err != nil && client.CodeOf(err) == "" {
		return daemonError{err}
	}
	return err
}

func (d *driver) prepare(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	status, err := d.Daemon.Status(ctx)
	if err != nil {
		return fromDaemon(err)
	}
	ask, err := askOf(claim, status, d.Config)
	if err != nil {
		return err
	}
	// A claim keeps its UID when it is allocated anew.
	if old, ok := shareOf(status, ask.Owner.ID); ok && !slices.EqualFunc(old.GPUs, ask.Exact, samePart) {
		if err := d.unprepare(ctx, ask.Owner.ID); err != nil {
			return err
		}
	}
	grant, err := d.Daemon.Grant(ctx, ask)
	if err != nil {
		return fromDaemon(err)
	}
	return d.cdi.Write(ask.Owner.ID, grant.Edits)
}

func samePart(granted, asked share.GPU) bool {
	if asked.Partition.Profile != "" {
		granted.Cap, granted.Compute, granted.Partition.UUID = 0, 0, "" // the daemon fills these in
	}
	return granted == asked
}

func (d *driver) unprepare(ctx context.Context, uid string) error {
	status, err := d.Daemon.Status(ctx)
	if err != nil {
		return fromDaemon(err)
	}
	if s, ok := shareOf(status, uid); ok {
		if err := d.Daemon.Release(ctx, s.ID); err != nil {
			return fromDaemon(err)
		}
		if status, err = d.Daemon.Status(ctx); err != nil {
			return fromDaemon(err)
		}
		if _, kept := shareOf(status, uid); kept {
			return fmt.Errorf("share %s of %v still has processes; it ends when they have gone", s.ID, s.Owner)
		}
	}
	return d.cdi.Remove(uid)
}

func shareOf(status client.Status, uid string) (share.Share, bool) {
	for _, s := range status.Shares {
		if s.Owner.Kind == share.KindClaim && s.Owner.ID == uid {
			return s.Share, true
		}
	}
	return share.Share{}, false
}
