package dra

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// apiTimeout bounds how long a silent API server keeps kubelet waiting for d.claims.
const apiTimeout = 5 * time.Second

// sweep ends the shares of claims that kubelet will never unprepare, as when it
// has lost its checkpoint. The scheduler takes their room to be free.
func (d *driver) sweep(ctx context.Context) {
	var shares []share.Owner
	err := d.change(ctx, func() error {
		status, err := d.Daemon.Status(ctx)
		if err != nil {
			return fromDaemon(err)
		}
		for _, s := range status.Shares {
			if s.Owner.Kind == share.KindClaim {
				shares = append(shares, s.Owner)
			}
		}
		// A CDI folder that is not under /run keeps its files over a reboot.
		uids, err := d.cdi.List()
		for _, uid := range uids {
			if _, ok := shareOf(status, uid); !ok {
				err = errors.Join(err, d.cdi.Remove(uid))
			}
		}
		return err
	})
	for _, owner := range shares {
		if err == nil {
			err = d.change(ctx, func() error { return d.endIfAbandoned(ctx, owner) })
		}
	}
	if err != nil && ctx.Err() == nil {
		d.Log.WithError(err).Warn("could not look for shares whose claims have gone")
	}
}

func (d *driver) endIfAbandoned(ctx context.Context, owner share.Owner) error {
	namespace, name, _ := strings.Cut(owner.Name, "/")
	asking, stop := context.WithTimeout(ctx, apiTimeout)
	defer stop()
	claim, err := d.API.ResourceV1().ResourceClaims(namespace).Get(asking, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
	case err != nil:
		return err
	case string(claim.UID) == owner.ID &&
		slices.ContainsFunc(resultsOf(claim), func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Pool == d.NodeName }):
		return nil
	}
	log := d.Log.WithField("claim", owner.Name)
	if err := d.unprepare(ctx, owner.ID); err != nil {
		log.WithError(err).Warn("it is no longer allocated here, but its share is left")
	} else {
		log.Info("it is no longer allocated here, and its share has ended")
	}
	return nil
}
