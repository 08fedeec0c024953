package lab

import (
	"encoding/json"
	"fmt"
	"strings"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// Status returns what `gpu-shared status --json` prints.
func (n *Node) Status() client.Status {
	n.t.Helper()
	var status client.Status
	Check(n.t, json.Unmarshal([]byte(Output(n.t, n.CLI("status", "--json"))), &status))
	return status
}

// Events returns the daemon's events of one kind, oldest first.
func (n *Node) Events(kind client.EventKind) []client.Event {
	n.t.Helper()
	var events []client.Event
	for line := range strings.Lines(Output(n.t, n.CLI("events", "--json"))) {
		var event client.Event
		Check(n.t, json.Unmarshal([]byte(line), &event))
		if event.Kind == kind {
			events = append(events, event)
		}
	}
	return events
}

// AwaitShares waits until the node has that many shares, and returns its status then.
func (n *Node) AwaitShares(count int) client.Status {
	n.t.Helper()
	var status client.Status
	Await(n.t, fmt.Sprint(count, " shares"), func() bool {
		status = n.Status()
		return len(status.Shares) == count
	})
	return status
}

// AwaitEmpty waits until no share is left, and checks that none left a booking or a mount.
func (n *Node) AwaitEmpty() {
	n.t.Helper()
	for _, gpu := range n.AwaitShares(0).GPUs {
		if gpu.Booked != 0 {
			n.t.Errorf("GPU %d has no share, but %v booked", gpu.Index, gpu.Booked)
		}
	}
	Await(n.t, "the shares' mounts to go", func() bool {
		points, err := mountsUnder(n.StateDir())
		Check(n.t, err)
		return len(points) == 0
	})
}
