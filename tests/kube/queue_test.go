package kube_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	core "k8s.io/api/core/v1"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// idlePod runs on card 0.
func idlePod(name string, gib int64) *core.Pod {
	return gibPod(name, gib, "GPU_SHARED_DEVICES=0")
}

func (s *site) awaitQueue(kinds ...share.Kind) {
	s.t.Helper()
	lab.Await(s.t, "the queue to change", func() bool {
		return slices.EqualFunc(s.Status().Queue, kinds, func(w client.Waiter, kind share.Kind) bool { return w.Owner.Kind == kind })
	})
}

func TestPodsAndExecJobsWaitInOneLine(t *testing.T) {
	t.Parallel()
	s := withPlugin(t, "t4", offerMemory, memoryGiB, 15)
	holder := probe.Start(t, s.Exec(lab.Request{"memory": "10Gi"})).Context(0)
	small := lab.Request{"memory": "4Gi"}

	// Room is kept for a pod, until it is deleted.
	s.create(idlePod("deleted", 12))
	s.awaitQueue(share.KindAllotment)
	lab.Fails(t, s.Exec(small, "true"), "kept")
	s.remove("deleted")
	removed := time.Now()
	if s.awaitQueue(); time.Since(removed) > 15*time.Second {
		t.Errorf("the deleted pod kept its place for %v", time.Since(removed))
	}
	lab.Output(t, s.Exec(small, "true"))

	// Room is kept for a job too, and each starts in its turn.
	first := probe.Launch(t, s.Exec(lab.Request{"memory": "12Gi", "wait": "forever"}))
	s.awaitQueue(share.KindExec)
	lab.Fails(t, s.Exec(small, "true"), "kept") // from now on it stays first, though its user holds more than the pod's
	s.create(idlePod("pod", 4))
	s.awaitQueue(share.KindExec, share.KindAllotment)
	holder.Close()
	first.Context(0)
	s.expectPending("pod")
	first.Close()
	s.awaitRunning("pod")
}

// holdGrants gives a state folder whose socket leads to the daemon, but never answers a call that has these
// words. It counts the calls that it has held, and those of them that their caller gave up.
func (s *site) holdGrants(words string) (dir string, held, givenUp *atomic.Int32) {
	s.t.Helper()
	dir, held, givenUp = lab.TempDir(s.t), new(atomic.Int32), new(atomic.Int32)
	listener, err := net.Listen("unix", layout.Socket(dir))
	lab.Check(s.t, err)
	daemon := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "daemon"})
	daemon.Transport = &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", layout.Socket(s.StateDir()))
	}}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the daemon refuses half of one
		if bytes.Contains(body, []byte(words)) {
			held.Add(1)
			<-r.Context().Done()
			givenUp.Add(1)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		daemon.ServeHTTP(w, r)
	})}
	go func() { _ = server.Serve(listener) }()
	s.t.Cleanup(func() { _ = server.Close() })
	return dir, held, givenUp
}

func TestPodsEndAndStartWhileAnothersGrantIsSlow(t *testing.T) {
	t.Parallel()
	s := join(t, newNode(t, "t4"), offerMemory, lab.KubeOptions{})
	dir, held, givenUp := s.holdGrants(`"pod":"slow"`)
	plugin := s.pluginCommand()
	plugin.Env = append(plugin.Env, "GPU_SHARED_STATE_DIR="+dir)
	lab.Start(t, plugin)
	s.awaitAllocatable(memoryGiB, 15)
	s.create(idlePod("ending", 1))
	s.awaitRunning("ending")
	s.create(idlePod("slow", 1))
	lab.Await(t, "the slow grant to begin", func() bool { return held.Load() > 0 })

	s.remove("ending")
	s.AwaitShares(0)
	s.create(idlePod("next", 1))
	if s.AwaitShares(1); givenUp.Load() > 0 {
		t.Error("the other pods waited until the slow grant was given up")
	}
}
