package dra

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/sweep"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// PrepareResourceClaims implements kubeletplugin.DRAPlugin.
func (d *driver) PrepareResourceClaims(ctx context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		err := d.persist(ctx, string(claim.UID), func(status client.Status) error { return d.prepare(ctx, claim, status) })
		if err != nil {
			d.Log.WithError(err).WithField("claim", claim.Namespace+"/"+claim.Name).Warn("could not book the claim's share")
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
		uid := string(claim.UID)
		results[claim.UID] = d.persist(ctx, uid, func(status client.Status) error { return d.unprepare(ctx, uid, status) })
	}
	return results, nil
}

// persist runs step under a claim's lock, and again while the daemon may be restarting, or the last
// tenant may be giving its memory back. Kubelet would try again too, but only a minute later.
func (d *driver) persist(ctx context.Context, uid string, step func(client.Status) error) (err error) {
	attempt := func() error {
		if !d.sweeper.TryLock(uid) {
			return temporary{errors.New("an earlier call is still booking or releasing the claim's share")}
		}
		defer d.sweeper.Unlock(uid)
		status, err := d.Daemon.Status(ctx)
		if err != nil {
			return fromDaemon(err)
		}
		return step(status)
	}
	retry.For(ctx, daemonGrace, daemonGrace/100, func() bool {
		err = attempt()
		return !errors.As(err, new(temporary))
	})
	return err
}

// temporary is an error of the daemon's that is likely to pass within seconds.
type temporary struct{ error }

func fromDaemon(err error) error {
	if code := client.CodeOf(err); err != nil && (code == "" || code == client.CodeNotReady) {
		return temporary{err}
	}
	return err
}

func (d *driver) prepare(ctx context.Context, claim *resourceapi.ResourceClaim, status client.Status) error {
	ask, err := askOf(claim, status, d.Config)
	if err != nil {
		return err
	}
	old, booked := d.sweeper.ShareOf(status, ask.Owner.ID)
	// A pod that joins others finds the share as the first one's annotations have made it.
	if !booked || len(claim.Status.ReservedFor) < 2 || !slices.EqualFunc(old.GPUs, ask.Exact, within) {
		if err := d.heedPod(ctx, &ask, claim, status); err != nil {
			return err
		}
		// A claim keeps its UID when it is allocated anew.
		if booked && !slices.EqualFunc(old.GPUs, ask.Exact, func(a, b share.GPU) bool { return within(a, b) && within(b, a) }) {
			if err := d.release(ctx, old); err != nil {
				return err
			}
		}
	}
	grant, err := d.Daemon.Grant(ctx, ask)
	if client.CodeOf(err) == client.CodeNoRoom && slices.ContainsFunc(status.Shares, func(s client.ShareStatus) bool { return s.State == client.StateDraining }) {
		return temporary{err}
	}
	if err != nil {
		return fromDaemon(err)
	}
	return d.cdi.Write(ask.Owner.ID, grant.Edits, nil)
}

// heedPod adds the class and the annotations of the first pod that uses a claim.
func (d *driver) heedPod(ctx context.Context, ask *client.Ask, claim *resourceapi.ResourceClaim, status client.Status) error {
	for _, user := range claim.Status.ReservedFor {
		if pod := d.Node.LivePod(string(user.UID)); pod != nil {
			asked, err := share.Parse(pod.Annotations, nil)
			if err != nil {
				return err
			}
			ask.Pod, ask.PriorityClass = pod.Name, pod.Spec.PriorityClassName
			for _, note := range narrow(ask, asked, status.GPUs) {
				_ = d.Node.WarnPod(ctx, pod, cluster.Warning{Reason: "GPURequestIgnored", Message: note}) // it is logged
			}
			return nil
		}
	}
	if !slices.ContainsFunc(claim.Status.ReservedFor, func(user resourceapi.ResourceClaimConsumerReference) bool { return user.Resource == "pods" }) {
		return nil
	}
	return temporary{errors.New("its pod is not yet known to gpu-shared-kubelet; if this lasts, check that it reaches the API server")}
}

// within allows for amounts that a pod's annotations have lowered.
func within(granted, asked share.GPU) bool {
	granted.Partition.UUID, asked.Partition.UUID = "", "" // the daemon fills in this, and a partition's amounts
	return granted.UUID == asked.UUID && granted.Partition == asked.Partition &&
		(asked.Partition.Profile != "" || granted.Cap <= asked.Cap && granted.Compute <= asked.Compute)
}

func (d *driver) unprepare(ctx context.Context, uid string, status client.Status) error {
	if s, ok := d.sweeper.ShareOf(status, uid); ok {
		if err := d.release(ctx, s); err != nil {
			return err
		}
	}
	return d.cdi.Remove(uid)
}

func (d *driver) release(ctx context.Context, s share.Share) error {
	if err := d.Daemon.Release(ctx, s.ID); err != nil {
		return fromDaemon(err)
	}
	status, err := d.Daemon.Status(ctx)
	if kept, _ := d.sweeper.ShareOf(status, s.Owner.ID); kept.ID == s.ID {
		return fmt.Errorf("share %s of %v still has processes; it ends when they have exited", s.ID, s.Owner)
	}
	return fromDaemon(err)
}

// sweep ends the shares of claims that kubelet will never unprepare. The scheduler takes their room to be free.
func (d *driver) sweep(ctx context.Context) {
	retry.For(ctx, daemonGrace, daemonGrace/100, func() bool { // the daemon may be starting beside us
		_, err := d.Daemon.Status(ctx)
		return err == nil
	})
	d.sweeper.Run(ctx, sweepPeriod, nil)
}

func (d *driver) unused(ctx context.Context, all sweep.Holdings) (unused sweep.Holdings, err error) {
	inUse := map[string]bool{}
	for _, s := range all.Shares {
		if inUse[s.Owner.ID], err = d.allocatedHere(ctx, s.Owner); err != nil {
			return unused, err
		}
		if !inUse[s.Owner.ID] {
			unused.Shares = append(unused.Shares, s)
		}
	}
	// A device with no share is left by a reboot, where the CDI folder is not under /run.
	unused.Devices = slices.DeleteFunc(all.Devices, func(uid string) bool { return inUse[uid] })
	return unused, nil
}

func (d *driver) allocatedHere(ctx context.Context, owner share.Owner) (bool, error) {
	const timeout = 5 * time.Second // kubelet may be waiting for the sweep's lock
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	namespace, name, _ := strings.Cut(owner.Name, "/")
	claim, err := d.API.ResourceV1().ResourceClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	if apierrors.IsForbidden(err) { // the chart has taken the right away, as DRA is no longer offered
		return d.Node.NamesClaim(namespace, name), nil
	}
	return err == nil && string(claim.UID) == owner.ID &&
		slices.ContainsFunc(resultsOf(claim), func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Pool == d.Node.Name }), err
}
