package dra

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sirupsen/logrus"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/kube/internal/cdispec"
	"gpu-shared.io/gpu-shared/kube/internal/sweep"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// driverWith gives a driver whose daemon answers with the replies in turn. All must be used.
func driverWith(t *testing.T, replies ...any) *driver {
	t.Helper()
	dir, err := os.MkdirTemp("", "dra") // t.TempDir is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("unix", layout.Socket(dir))
	if err != nil {
		t.Fatal(err)
	}
	var mu sync.Mutex
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		var reply any = client.Error{Code: client.CodeInternal, Message: "one call too many"}
		if len(replies) > 0 {
			reply, replies = replies[0], replies[1:]
		}
		if _, refusal := reply.(client.Error); refusal {
			w.WriteHeader(http.StatusConflict)
		}
		_ = json.NewEncoder(w).Encode(reply)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() {
		server.Close()
		os.RemoveAll(dir)
		mu.Lock()
		defer mu.Unlock()
		if len(replies) > 0 {
			t.Errorf("the driver never asked for %+v", replies)
		}
	})
	log := logrus.New()
	log.SetOutput(io.Discard)
	d := &driver{Options: Options{Config: byDRA(), Daemon: client.New(dir), Log: log}, cdi: cdispec.Devices{Dir: dir, Class: "claim"}}
	d.sweeper = &sweep.Sweeper{Kind: share.KindClaim, Devices: d.cdi, Daemon: d.Daemon, Log: log}
	return d
}

// nodeWith has one card, with a share of 8Gi for the claim "u" in each of the states.
func nodeWith(states ...client.State) client.Status {
	status := client.Status{GPUs: []client.GPUStatus{card(0)}}
	for _, state := range states {
		status.GPUs[0].Booked += 8 * share.GiB
		status.GPUs[0].Free -= 8 * share.GiB
		status.Shares = append(status.Shares, client.ShareStatus{State: state, Share: share.Share{
			ID: share.ID(state), Owner: share.Owner{Kind: share.KindClaim, ID: "u"}, GPUs: []share.GPU{{UUID: "GPU-0", Cap: 8 * share.GiB}},
		}})
	}
	return status
}

func TestClaimWaitsForTheDriverAndForMemoryThatIsOnItsWayBack(t *testing.T) {
	notReady, noRoom := client.Error{Code: client.CodeNotReady, Message: "no driver"}, client.Error{Code: client.CodeNoRoom, Message: "no room"}
	claim := claimOf(t, "", result("a", "gpu-0", "memory: 12Gi"), "")
	for name, test := range map[string]struct {
		replies []any
		want    client.Code
	}{
		"no driver yet":      {replies: []any{notReady, nodeWith(), client.Grant{}}},
		"a draining share":   {replies: []any{nodeWith(client.StateDraining), noRoom, nodeWith(), client.Grant{}}},
		"an older share":     {replies: []any{nodeWith(client.StateRunning), struct{}{}, nodeWith(client.StateDraining), client.Grant{}}},
		"no room on its way": {replies: []any{nodeWith(), noRoom}, want: client.CodeNoRoom},
	} {
		t.Run(name, func(t *testing.T) {
			results, _ := driverWith(t, test.replies...).PrepareResourceClaims(t.Context(), []*resourceapi.ResourceClaim{claim})
			if err := results["u"].Err; (err == nil) != (test.want == "") || client.CodeOf(err) != test.want {
				t.Errorf("got %v, want %q", err, test.want)
			}
		})
	}
}

func TestClaimIsUnpreparedWhileItsShareDrainsButNotWhileItRuns(t *testing.T) {
	for after, kept := range map[client.State]bool{client.StateDraining: false, client.StateRunning: true} {
		d := driverWith(t, nodeWith(client.StateRunning), struct{}{}, nodeWith(after))
		results, _ := d.UnprepareResourceClaims(t.Context(), []kubeletplugin.NamespacedObject{{UID: "u"}})
		if err := results["u"]; (err != nil) != kept || kept && !strings.Contains(err.Error(), "still has processes") {
			t.Errorf("with the share %s: %v", after, err)
		}
	}
}

func TestSchedulerIsNotOfferedMemoryThatIsStillDraining(t *testing.T) {
	for state, want := range map[client.State]share.Bytes{client.StateRunning: 16 * share.GiB, client.StateDraining: 8 * share.GiB} {
		if status := nodeWith(state); offerOf(status, byDRA()).cards[0].Capacity[memory].Value != size(want) {
			t.Errorf("with a claim's share %s, the capacity is not %v", state, want)
		}
	}
}

func TestSweepPassesOverAClaimThatIsBeingPrepared(t *testing.T) {
	d := driverWith(t, nodeWith(client.StateRunning))
	d.sweeper.Unused = func(_ context.Context, all sweep.Holdings) (sweep.Holdings, error) { return all, nil }
	d.sweeper.TryLock("u")
	if err := d.sweeper.Once(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestSweepReleasesOnlyWhatIsStillUnusedUnderItsLock(t *testing.T) {
	running := nodeWith(client.StateRunning)
	for wantedAgain, replies := range map[bool][]any{true: {running, running, running}, false: {running, running, struct{}{}, nodeWith()}} {
		d, looks := driverWith(t, replies...), 0
		d.sweeper.Unused = func(_ context.Context, all sweep.Holdings) (sweep.Holdings, error) {
			if looks++; looks > 1 && wantedAgain {
				return sweep.Holdings{}, nil
			}
			return all, nil
		}
		if err := d.cdi.Write("u", client.Grant{}.Edits, nil); err != nil {
			t.Fatal(err)
		}
		err := d.sweeper.Once(t.Context())
		if left, _ := d.cdi.List(); err != nil || slices.Contains(left, "u") != wantedAgain {
			t.Errorf("wanted again: %v; the sweep left %v, with %v", wantedAgain, left, err)
		}
	}
}
