package allocator

import (
	"fmt"
	"testing"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

func podOf(name string, priority int32, created int64) *core.Pod {
	return &core.Pod{ObjectMeta: meta.ObjectMeta{Name: name, CreationTimestamp: meta.Unix(created, 0)}, Spec: core.PodSpec{Priority: &priority}}
}

func asking(gib share.Bytes, gpus int) share.Request {
	return share.Request{Memory: share.Memory{Bytes: gib * share.GiB}, GPUs: gpus, Devices: []string{"GPU-0", "GPU-1"}}
}

func TestNobodyIsEvictedForRoomThatThePodWouldNotGet(t *testing.T) {
	waiting := func(name string, reason client.WaitReason, cards ...string) client.Waiter {
		return client.Waiter{Owner: share.Owner{ID: name}, User: name, Reason: reason, Request: share.Request{Devices: cards}}
	}
	me := waiting("me", client.WaitRoom)
	for name, test := range map[string]struct {
		queue         []client.Waiter
		cards, shares int
	}{
		"first":                   {[]client.Waiter{me, waiting("other", client.WaitRoom)}, 2, 1},
		"not in the queue":        {nil, 0, 0},
		"over its quota":          {[]client.Waiter{waiting("me", client.WaitQuota)}, 0, 0},
		"waiting for its turn":    {[]client.Waiter{waiting("me", client.WaitTurn)}, 0, 0},
		"waiting for a card":      {[]client.Waiter{waiting("me", client.WaitCard)}, 0, 0},
		"second":                  {[]client.Waiter{waiting("other", client.WaitRoom), me}, 0, 1},
		"second for one card":     {[]client.Waiter{waiting("other", client.WaitRoom, "1"), me}, 1, 1},
		"behind one with no card": {[]client.Waiter{waiting("other", client.WaitCard), me}, 2, 1},
		"behind the holder's own": {[]client.Waiter{waiting("holder", client.WaitQuota), me}, 2, 0},
	} {
		status := client.Status{GPUs: cardsWith(2, 2), Shares: []client.ShareStatus{{Share: share.Share{User: "holder"}}}, Queue: test.queue}
		if cards, shares := withinReach(me.Owner, status); len(cards) != test.cards || len(shares) != test.shares {
			t.Errorf("%s: got %d cards and %d shares, want %d and %d", name, len(cards), len(shares), test.cards, test.shares)
		}
	}
}

func TestAsFewAndAsLowPodsAsWillDoAreEvicted(t *testing.T) {
	on := func(card int, gib share.Bytes, pod *core.Pod) holder {
		return holder{pod, []share.GPU{{UUID: fmt.Sprint("GPU-", card), Cap: gib * share.GiB}}}
	}
	for name, test := range map[string]struct {
		gpus    int
		holders []holder
		want    string
	}{
		"the lower priority":   {1, []holder{on(0, 9, podOf("a", 2, 0)), on(1, 3, podOf("b", 1, 0)), on(1, 3, podOf("c", 1, 0))}, "[b c]"},
		"the fewer pods":       {1, []holder{on(0, 3, podOf("a", 1, 0)), on(0, 3, podOf("b", 1, 0)), on(1, 9, podOf("c", 1, 0))}, "[c]"},
		"the youngest":         {1, []holder{on(0, 7, podOf("young", 1, 2)), on(0, 7, podOf("old", 1, 1))}, "[young]"},
		"none if one is going": {1, []holder{on(0, 9, podOf("a", 1, 0)), on(1, 9, nil)}, "[]"},
		"none in vain":         {1, []holder{on(0, 3, podOf("a", 1, 0)), on(1, 3, podOf("b", 1, 0))}, "[]"},
		"none for half":        {2, []holder{on(0, 9, podOf("a", 1, 0))}, "[]"},
		"on each card":         {2, []holder{on(0, 9, podOf("a", 1, 0)), on(1, 9, podOf("b", 1, 0))}, "[a b]"},
	} {
		pods := victims(asking(8, test.gpus), cardsWith(2, 2), test.holders)
		var names []string
		for _, pod := range pods {
			names = append(names, pod.Name)
		}
		if got := fmt.Sprint(names); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
