package scheduler

import (
	"context"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/pager"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/kube/internal/offer"
)

// Drained fails while any pod holds a share, or waits for the scheduler of that name.
func Drained(ctx context.Context, api typed.CoreV1Interface, name string) error {
	const mostNamed = 20
	nodes, err := api.Nodes().List(ctx, meta.ListOptions{})
	if err != nil {
		return err
	}
	offers := map[string]*offer.Node{}
	for _, node := range nodes.Items {
		offers[node.Name], _ = offer.OfNode(&node) // its pods' limits still count
	}
	var left, drain []string
	list := pager.New(func(ctx context.Context, o meta.ListOptions) (runtime.Object, error) {
		return api.Pods("").List(ctx, o)
	})
	err = list.EachListItem(ctx, meta.ListOptions{FieldSelector: unfinished.String()}, func(object runtime.Object) error {
		pod := object.(*core.Pod)
		if node := pod.Spec.NodeName; node == "" && pod.Spec.SchedulerName == name {
			left = append(left, fmt.Sprintf("%s/%s, which is pending", pod.Namespace, pod.Name))
		} else if node != "" && holdsShare(pod, offers[node]) {
			left, drain = append(left, fmt.Sprintf("%s/%s on %s", pod.Namespace, pod.Name, node)), append(drain, node)
		}
		return nil
	})
	if err != nil || len(left) == 0 {
		return err
	}
	fix := "Delete them and what makes them"
	if slices.Sort(drain); len(drain) > 0 {
		fix += ", or run `kubectl drain --ignore-daemonsets " + strings.Join(slices.Compact(drain), " ") + "`"
	}
	return fmt.Errorf("gpu-shared cannot be removed while pods depend on it, and %d do:\n  %s\n%s. To remove it all the same, add --no-hooks",
		len(left), strings.Join(left[:min(len(left), mostNamed)], "\n  "), fix)
}

func holdsShare(pod *core.Pod, n *offer.Node) bool {
	for resource := range limits.Units(pod) {
		if resource == config.MemoryResource || n != nil && n.Config.Resources()[resource] != "" {
			return true
		}
	}
	return n != nil && slices.ContainsFunc(n.Shares, func(s offer.Share) bool { return s.Pod == pod.UID })
}
