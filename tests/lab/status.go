package lab

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"gpu-shared.io/gpu-shared/internal/history"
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

// Share returns the share of that name, and checks that no card is overbooked.
func (n *Node) Share(name string) client.ShareStatus {
	n.t.Helper()
	status := n.Status()
	for _, g := range status.GPUs {
		if g.Booked > g.Usable {
			n.t.Errorf("GPU %d has %v booked of %v", g.Index, g.Booked, g.Usable)
		}
	}
	i := slices.IndexFunc(status.Shares, func(s client.ShareStatus) bool { return s.Owner.Name == name })
	if i < 0 {
		n.t.Fatalf("no share is named %s", name)
	}
	return status.Shares[i]
}

// AwaitQueued waits until the request of that name is in the queue, for one of reasons if any is given.
func (n *Node) AwaitQueued(name string, reasons ...client.WaitReason) client.Waiter {
	n.t.Helper()
	var waiter client.Waiter
	Await(n.t, fmt.Sprint(name, " to be in the queue ", reasons), func() bool {
		return slices.ContainsFunc(n.Status().Queue, func(w client.Waiter) bool {
			waiter = w
			return w.Owner.Name == name && (reasons == nil || slices.Contains(reasons, w.Reason))
		})
	})
	return waiter
}

// History returns the records of the shares that have ended.
func (n *Node) History(flags ...string) (records []history.Record) {
	n.t.Helper()
	for line := range strings.Lines(Output(n.t, n.CLI(append([]string{"history", "--json"}, flags...)...))) {
		var r history.Record
		Check(n.t, json.Unmarshal([]byte(line), &r))
		records = append(records, r)
	}
	return records
}

// CheckKills ends the test unless the watchdog has killed in just those shares, in that order.
func (n *Node) CheckKills(names ...string) []client.Event {
	n.t.Helper()
	var got []string
	kills := n.Events(client.EventKill)
	for _, e := range kills {
		got = append(got, e.Owner.Name)
	}
	if !slices.Equal(got, names) {
		n.t.Fatalf("the kills are %+v, want those of %v", kills, names)
	}
	return kills
}
