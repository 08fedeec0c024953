package e2e

import (
	"strings"
	"sync"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// It runs alone, as it keeps every core busy.
func TestConcurrentCreatesNeverOverbook(t *testing.T) {
	lab.Slow(t)
	const creates, size = 200, share.Bytes(512 * MiB)
	node := lab.StartNode(t, "rtx2080ti,t4,p4")
	runc := node.Runc()
	bundles := make([]*lab.Bundle, creates)
	for i := range bundles {
		bundles[i] = runc.Bundle(lab.Container{Request: memory("512Mi")})
	}
	room := 0
	for _, gpu := range node.Status().GPUs {
		room += int(gpu.Usable / size)
	}

	results := make([]error, creates)
	var all sync.WaitGroup
	for i, bundle := range bundles {
		all.Go(func() { results[i] = bundle.Create() })
	}
	all.Wait()

	// No share has ended yet, so what is booked now is the most that ever was.
	created := 0
	for _, err := range results {
		if err == nil {
			created++
		} else if !strings.Contains(err.Error(), "gpu-shared status") {
			t.Errorf("a create failed, but not for want of room: %v", err)
		}
	}
	status := node.Status()
	if created != room || len(status.Shares) != room {
		t.Errorf("%d containers hold %d shares, but there is room for %d", created, len(status.Shares), room)
	}
	for _, gpu := range status.GPUs {
		var caps share.Bytes
		for _, s := range status.Shares {
			caps += s.Cap(gpu.UUID)
		}
		if caps > gpu.Usable || caps != gpu.Booked {
			t.Errorf("GPU %d has caps of %v and %v booked, of %v", gpu.Index, caps, gpu.Booked, gpu.Usable)
		}
	}

	for _, name := range runc.Containers() {
		remove := runc.Command("delete", "--force", name)
		all.Go(func() {
			if out, err := remove.CombinedOutput(); err != nil {
				t.Errorf("deleting %s: %v: %s", name, err, out)
			}
		})
	}
	all.Wait()
	node.AwaitEmpty()
	node.KillDaemon()
	node.StartDaemon()
	if shares := node.Status().Shares; len(shares) != 0 {
		t.Errorf("%d shares came back from the ledger", len(shares))
	}
}

func TestShareOutlivesTheDaemon(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "rtx2080ti")
	runc := node.Runc()
	tenant := probe.Start(t, runc.Run(lab.Container{Name: "tenant", Request: memory("8Gi")}))
	id := node.AwaitShares(1).Shares[0].ID

	node.KillDaemon()
	checkContainerCap(t, tenant, 8*GiB)
	checkContainerCap(t, probe.Start(t, runc.Exec("tenant", lab.ProbePath)), 8*GiB)

	node.StartDaemon()
	if shares := node.Status().Shares; len(shares) != 1 || shares[0].ID != id {
		t.Fatalf("the shares are %+v, want %s alone", shares, id)
	}
	lab.Fails(t, runc.Run(refused(memory("4Gi"))), "4Gi")

	node.StopDaemon()
	tenant.Close()
	node.StartDaemon()
	node.AwaitEmpty()
}
