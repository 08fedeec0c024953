package lab

import (
	"encoding/binary"
	"fmt"
	"path/filepath"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// ParkingConfig turns parking on.
const ParkingConfig = "[parking]\nhost-memory = \"64Gi\"\n"

// StartParkingNode is StartNode with parking on, and fast checkpoints.
func StartParkingNode(t TB, models string, options ...func(*simgpu.Config)) *Node {
	t.Helper()
	n := NewNode(t, models, options...)
	n.Sim.Tune((*simgpu.Knobs).SetFastCheckpoints)
	n.Configure(ParkingConfig)
	n.StartDaemon()
	return n
}

// AwaitIdle waits until a tenant with park-after has made no call for that long.
func (n *Node) AwaitIdle(name string, seconds float64) {
	n.t.Helper()
	Await(n.t, name+" to be idle", func() bool { return n.Share(name).Parking.IdleSeconds >= seconds })
}

// AwaitCalled waits until a parked tenant wants to wake.
func (n *Node) AwaitCalled(name string) {
	n.t.Helper()
	Await(n.t, name+" to wait for room", func() bool { return !n.Share(name).Parking.WaitingSince.IsZero() })
}

// Order is the step of parking that the daemon asks of a tenant's processes.
type Order uint32

// The steps, as in the low bits of a limits page's order.
const (
	OrderRun Order = iota
	OrderLock
	OrderLeave
	OrderStay
)

// Order returns what a share's limits page says now.
func (n *Node) Order(s client.ShareStatus) Order {
	n.t.Helper()
	page := ReadFile(n.t, filepath.Join(n.StateDir(), "shares", string(s.ID), "limits"))
	return Order(binary.NativeEndian.Uint32([]byte(page[36:40])) & 3)
}

// AwaitOrder waits until a share's limits page has that order.
func (n *Node) AwaitOrder(s client.ShareStatus, order Order) {
	n.t.Helper()
	Await(n.t, fmt.Sprint("the order ", order), func() bool { return n.Order(s) == order })
}
