package report

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/kube/internal/cluster"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

var reasons = map[client.EventKind]string{
	client.EventKill:      "GPUMemoryKill",
	client.EventOverrun:   "GPUMemoryOverrun",
	client.EventUnhealthy: "GPUUnhealthy",
	client.EventUnwatched: "GPUUnwatched",
	client.EventCordon:    "GPUCordoned",
	client.EventWarning:   "GPUWarning",
}

// Events copies the daemon's events to the pod or the node that they concern, until ctx ends.
func Events(ctx context.Context, node *cluster.Node, daemon *client.Client) {
	const (
		// Kubernetes forgets an event after an hour. Newer ones may have come while we were away.
		oldest = time.Hour
		// A pod's status names a new container only after a while.
		waitForID   = time.Minute
		pause       = 500 * time.Millisecond
		mostPending = 256
	)
	type pending struct {
		client.Event
		until time.Time
	}
	incoming := make(chan client.Event)
	go daemon.Follow(ctx, 0, func(event client.Event) {
		if reasons[event.Kind] != "" && time.Since(event.Time) < oldest {
			select {
			case incoming <- event:
			case <-ctx.Done():
			}
		}
	})
	var queue []pending
	for ticks := time.Tick(pause); ; {
		select {
		case <-ctx.Done():
			return
		case event := <-incoming:
			if !record(ctx, node, event) {
				queue = append(queue[max(0, len(queue)-mostPending):], pending{event, time.Now().Add(waitForID)})
			}
		case <-ticks:
			queue = slices.DeleteFunc(queue, func(p pending) bool { return time.Now().After(p.until) || record(ctx, node, p.Event) })
		}
	}
}

// record reports whether it is done with the event.
func record(ctx context.Context, node *cluster.Node, event client.Event) bool {
	w := cluster.Warning{Reason: reasons[event.Kind], Message: event.Message, Time: event.Time}
	if event.Kind == client.EventUnhealthy || event.Kind == client.EventUnwatched || event.Kind == client.EventCordon {
		return node.WarnNode(ctx, w) == nil
	}
	if event.Kind == client.EventWarning && event.Owner.Kind == share.KindContainer {
		event.Container, w.Message = event.Owner.ID, strings.TrimPrefix(w.Message, event.Owner.String()+": ")
	}
	if event.Container == "" {
		return true
	}
	for _, pod := range node.Pods() {
		if name := containerOf(pod, event.Container); name != "" {
			w.Message = fmt.Sprintf("container %s: %s", name, w.Message)
			return node.WarnPod(ctx, pod, w) == nil
		}
	}
	return false
}

// containerOf gives the name of the pod's container that has, or last had, a runtime's id.
func containerOf(pod *core.Pod, id string) string {
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		last := c.LastTerminationState.Terminated
		if strings.HasSuffix(c.ContainerID, "://"+id) || last != nil && strings.HasSuffix(last.ContainerID, "://"+id) {
			return c.Name
		}
	}
	return ""
}
