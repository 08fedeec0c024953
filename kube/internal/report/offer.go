package report

import (
	"context"
	"encoding/json"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// Offer keeps the node's annotation true to its cards, until ctx ends. While the daemon is away, the last one stands.
func Offer(ctx context.Context, settings config.Config, node *cluster.Node, daemon *client.Client, log logrus.FieldLogger) {
	const period, renewal = time.Second, 30 * time.Second // someone may have replaced the node's object
	var published []byte
	var at time.Time
	failing := false
	retry.Until(ctx, period, func() bool {
		status, err := daemon.Status(ctx)
		if err != nil || !node.Synced() {
			return false
		}
		text, _ := json.Marshal(offer.Describe(settings, status, node.LivePods())) // it is plain data
		if string(text) == string(published) && time.Since(at) < renewal {
			return false
		}
		err = node.Patch(ctx, object{"metadata": object{"annotations": object{offer.NodeAnnotation: string(text)}}})
		if err == nil {
			published, at = text, time.Now()
		} else if !failing && ctx.Err() == nil {
			log.WithError(err).Warn("could not tell the scheduler of the node's cards; will try again")
		}
		failing = err != nil
		return false
	})
}
