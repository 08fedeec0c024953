// Package schedule tests who gets room where the queue, quotas, borrowing and parking meet,
// with the real library and the real daemon on simulated cards.
package schedule

import (
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	MiB = lab.MiB
	GiB = lab.GiB
)

func TestMain(m *testing.M) {
	lab.Sandbox()
	m.Run()
}

// start runs a tenant under exec, with keys such as "name=job memory=4Gi".
func start(t *testing.T, node *lab.Node, keys string) *probe.Probe {
	t.Helper()
	return probe.Start(t, node.Exec(lab.Keys(keys)))
}

// enqueue starts a request that must wait, and returns once it is in the queue.
func enqueue(t *testing.T, node *lab.Node, name, keys string) *probe.Probe {
	t.Helper()
	p := probe.Launch(t, node.Exec(lab.Keys(keys+" wait=forever name="+name)))
	t.Cleanup(func() { p.Signal(syscall.SIGTERM) })
	node.AwaitQueued(name)
	return p
}

func restart(node *lab.Node, config string) {
	node.StopDaemon()
	node.Configure(config)
	node.StartDaemon()
}

func checkState(t *testing.T, node *lab.Node, name string, want client.State) {
	t.Helper()
	if got := node.Share(name).State; got != want {
		t.Errorf("%s is %s, want %s", name, got, want)
	}
}
