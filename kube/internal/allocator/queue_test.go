package allocator

import (
	"fmt"
	"testing"
	"time"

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

func TestPodLeavesRoomForThoseBeforeIt(t *testing.T) {
	waiting := func(name string, gib share.Bytes, priority int32, since int64, reason client.WaitReason) waiter {
		return waiter{Ask: client.Ask{Owner: share.Owner{ID: name}, Request: asking(gib, 1)}, pod: podOf(name, priority, 0), since: time.Unix(since, 0), reason: reason}
	}
	me := waiting("me", 2, 0, 5, "")
	evictedFor := waiting("other", 8, 0, 1, client.WaitRoom)
	evictedFor.nominated = []string{"GPU-0"}
	for name, test := range map[string]struct {
		before waiter
		want   string // the cards that it may use, and those that it prefers
	}{
		"only itself":              {me, "[GPU-0 GPU-1] []"},
		"an earlier equal":         {waiting("other", 8, 0, 1, client.WaitRoom), "[GPU-0 GPU-1] [GPU-0]"},
		"a later equal":            {waiting("other", 8, 0, 9, client.WaitRoom), "[GPU-0 GPU-1] []"},
		"an earlier, lower one":    {waiting("other", 8, -1, 1, client.WaitRoom), "[GPU-0 GPU-1] []"},
		"a later, higher one":      {waiting("other", 8, 1, 9, client.WaitRoom), "[GPU-0] []"},
		"a higher one that's less": {waiting("other", 5, 1, 9, client.WaitRoom), "[GPU-0 GPU-1] []"},
		"a higher one over quota":  {waiting("other", 8, 1, 1, client.WaitQuota), "[GPU-0 GPU-1] []"},
		"one that was evicted for": {evictedFor, "[GPU-1] []"},
	} {
		if turn := turnOf(me, []waiter{test.before}, cardsWith(2, 7, 9)); fmt.Sprint(turn.allowed, turn.preferred) != test.want {
			t.Errorf("%s: got %v and %v, want %s", name, turn.allowed, turn.preferred, test.want)
		}
	}
}

func TestPodThatStopsAskingLosesItsPlace(t *testing.T) {
	var q queue
	now, still := time.Now(), func(*core.Pod) bool { return true }
	q.note(waiter{pod: podOf("a", 0, 0), reason: client.WaitRoom}, now)
	if before, after := q.list(now, still), q.list(now.Add(2*forgetAfter), still); len(before) != 1 || len(after) != 0 {
		t.Errorf("%d waited at first, and %d later", len(before), len(after))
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
		"the lower priority":   {1, []holder{on(0, 9, podOf("a", 2, 0)), on(1, 3, podOf("b", 1, 0)), on(1, 3, podOf("c", 1, 0))}, "[b c] [GPU-1]"},
		"the fewer pods":       {1, []holder{on(0, 3, podOf("a", 1, 0)), on(0, 3, podOf("b", 1, 0)), on(1, 9, podOf("c", 1, 0))}, "[c] [GPU-1]"},
		"the youngest":         {1, []holder{on(0, 7, podOf("young", 1, 2)), on(0, 7, podOf("old", 1, 1))}, "[young] [GPU-0]"},
		"none if one is going": {1, []holder{on(0, 9, podOf("a", 1, 0)), on(1, 9, nil)}, "[] [GPU-1]"},
		"none in vain":         {1, []holder{on(0, 3, podOf("a", 1, 0)), on(1, 3, podOf("b", 1, 0))}, "[] []"},
		"none for half":        {2, []holder{on(0, 9, podOf("a", 1, 0))}, "[] []"},
		"on each card":         {2, []holder{on(0, 9, podOf("a", 1, 0)), on(1, 9, podOf("b", 1, 0))}, "[a b] [GPU-0 GPU-1]"},
	} {
		pods, cards := victims(asking(8, test.gpus), cardsWith(2, 2), test.holders)
		var names []string
		for _, pod := range pods {
			names = append(names, pod.Name)
		}
		if got := fmt.Sprint(names, cards); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
