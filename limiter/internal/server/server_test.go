package server

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/events"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/node"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

var methods = []string{"GET", "POST", "PATCH", "DELETE", "PUT"}

// FuzzHandlers sends any request as any caller. "ID" in a path stands for a share that exists, and
// "UUID" in a body for a card.
func FuzzHandlers(f *testing.F) {
	const get, post, patch, remove, put, stranger, member, admin = 0, 1, 2, 3, 4, 0, 1, 2
	const owner = `{"owner":{"kind":"container","id":"c","name":"\u001b[2J\n"},"bare":true,`
	for _, seed := range []struct {
		method     uint8
		path, body string
	}{
		{get, "/v1/status", ""},
		{get, "/v1/events?after=1&wait=true", ""},
		{get, "/v1/events?after=-1", ""},
		{post, "/v1/shares", owner + `"request":{"memory":"1Gi","gpus":1,"devices":["0"]}}`},
		{post, "/v1/shares", owner + `"request":{"memory":"100%","gpus":-1},"minors":[-1],"visible":[""]}`},
		{post, "/v1/shares", owner + `"exact":[{"uuid":"UUID","cap":9223372036854775807,"compute":-5}]}`},
		{post, "/v1/shares", owner + `"exact":[{"uuid":"UUID","cap":1073741824},{"uuid":"UUID","cap":-1}]}`},
		{post, "/v1/shares", `{"owner":{"kind":"exec","id":"../x"},"request":{"memory":"1Gi","isolation":"mig"}}`},
		{post, "/v1/shares", strings.Repeat("[", 100_000)},
		{post, "/v1/shares/ID/bindings", `{"pid":-1,"container":"c"}`},
		{patch, "/v1/shares/ID", `{"request":{"memory":"2Gi"},"force":true}`},
		{remove, "/v1/shares/ID", ""},
		{remove, "/v1/shares/ID?status=x", ""},
		{post, "/v1/shares/ID/stop", ""},
		{post, "/v1/shares", `{"owner":{"kind":"exec","id":"1"},"request":{"memory":"1Gi","user":"root","name":"\u001b[2J","wait":"0"}}`},
		{remove, "/v1/shares/..%2fledger", ""},
		{post, "/v1/events", `{"kind":"refused","owner":{"kind":"exec","id":"1"},"message":"\u001b[2J"}`},
		{put, "/v1/gpus/0/mig", `{"enabled":true}`},
	} {
		for _, who := range []uint8{stranger, member, admin} {
			f.Add(who, seed.method, seed.path, []byte(seed.body))
		}
	}

	sim := lab.NewNode(f, "t4,a100+mig")
	journal, err := events.Open(events.Path(f.TempDir()), gpu.Quiet())
	lab.Check(f, err)
	f.Cleanup(journal.Close)
	n, err := node.Open(f.Context(), node.Options{Events: journal, StateDir: sim.StateDir(), DriverRoot: sim.Sim.Root(), Log: gpu.Quiet()})
	lab.Check(f, err)
	f.Cleanup(n.Close)
	self, err := proc.ReadStat(os.Getpid())
	lab.Check(f, err)
	root := node.Caller{UID: os.Getuid(), Process: self.ID, Admin: true}
	callers := []node.Caller{{UID: 2000, Process: self.ID}, {UID: 1000, Process: self.ID, Member: true}, root}
	handler := Handler(func() (*node.Node, error) { return n, nil }, journal)

	f.Fuzz(func(t *testing.T, who, method uint8, path string, body []byte) {
		grant, err := n.Grant(t.Context(), root, client.Ask{
			Owner: share.Owner{Kind: share.KindContainer, ID: "first"}, NoLibrary: true,
			Request: share.Request{Memory: share.Memory{Bytes: share.GiB}},
		})
		lab.Check(t, err)
		defer func() {
			for _, s := range n.Status(t.Context()).Shares {
				lab.Check(t, n.Release(t.Context(), root, s.ID, nil))
			}
		}()

		caller := callers[int(who)%len(callers)]
		stopped, stop := context.WithCancel(t.Context())
		stop() // so that nothing waits for an event
		ctx := context.WithValue(context.WithValue(t.Context(), servingKey{}, stopped), callerKey{}, func(context.Context) (node.Caller, error) { return caller, nil })
		request, err := http.NewRequestWithContext(ctx, methods[int(method)%len(methods)],
			"http://daemon/"+strings.TrimPrefix(strings.ReplaceAll(path, "ID", string(grant.Share.ID)), "/"),
			bytes.NewReader(bytes.ReplaceAll(body, []byte("UUID"), []byte(grant.Share.GPUs[0].UUID))))
		if err != nil {
			return
		}
		reply := httptest.NewRecorder()
		handler.ServeHTTP(reply, request)

		if reply.Code != http.StatusOK && reply.Header().Get("Content-Type") == "application/json" {
			var refusal client.Error
			if json.Unmarshal(reply.Body.Bytes(), &refusal) != nil || refusal.Message == "" || strings.ContainsAny(refusal.Message, "\x1b\r\n") {
				t.Errorf("the refusal is %s", reply.Body)
			}
		}
		checkBooks(t, n.Status(t.Context()), grant.Share, caller)
	})
}

func checkBooks(t *testing.T, status client.Status, first share.Share, caller node.Caller) {
	if !caller.Admin && (len(status.Shares) == 0 || status.Shares[0].Terms() != first.Terms()) ||
		!caller.Admin && !caller.Member && len(status.Shares) != 1 {
		t.Errorf("uid %d changed the shares to %+v", caller.UID, status.Shares)
	}
	for _, g := range status.GPUs {
		if g.Booked > g.Usable || g.Compute > 100 {
			t.Errorf("GPU %d has %v and %v booked", g.Index, g.Booked, g.Compute)
		}
	}
	for _, s := range status.Shares {
		for _, g := range s.GPUs {
			if g.Cap <= 0 || g.Compute < 0 || len(s.GPUs) > len(status.GPUs) {
				t.Errorf("a share is %+v", s)
			}
		}
	}
}
