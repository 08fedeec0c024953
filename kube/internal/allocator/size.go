package allocator

import (
	"context"
	"fmt"
	"slices"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/kube/internal/limits"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// CheckSize refuses a limit that no card of the node could ever hold. kubelet then fails the pod with that
// reason, and its units go to others. In any doubt it gives nil, and the pod waits with an event.
//
// kubelet does not say whose limit it is, and a pod may split a large one over several cards. So it is
// refused only if none of the pods that kubelet may be admitting could use it.
func (a *Allocator) CheckSize(ctx context.Context, resource string, count int) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second) // kubelet admits nothing meanwhile
	defer cancel()
	cards := a.cards.Load()
	if cards == nil || slices.ContainsFunc(limits.Cards(a.Config, resource, *cards), func(card client.GPUStatus) bool {
		return limits.UnitsOf(a.Config, resource, card) >= count || card.Usable == 0
	}) {
		return nil
	}
	pods, errPods := a.Node.ListPods(ctx)
	entries, errEntries := readCheckpoint(a.PluginDir, a.devices)
	if errPods != nil || errEntries != nil {
		return nil // in doubt
	}
	var refusal error
	for _, pod := range pods {
		asked, err := limits.Of(&pod, a.Config.Resources())
		if err != nil || pod.Status.Phase == core.PodFailed || pod.Status.Phase == core.PodSucceeded {
			continue
		}
		for _, l := range asked.Limits {
			if l.Resource != resource || l.Count != count || slices.ContainsFunc(entries, func(e entry) bool { return e.podUID == string(pod.UID) && e.container == l.Container }) {
				continue
			}
			if _, _, err = l.On(a.Config, *cards); err == nil {
				return nil
			}
			refusal = fmt.Errorf("gpu-shared: %w", err)
		}
	}
	return refusal
}

// NoteCards gives CheckSize the cards, so that it need not wait for the daemon.
func (a *Allocator) NoteCards(cards []client.GPUStatus) {
	a.cards.Store(&cards)
}
