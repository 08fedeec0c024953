package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
)

// checkDevices checks that a container may open the devices of the cards with these NVML indexes,
// and of no other card, even through a node that its root makes.
func checkDevices(t *testing.T, node *lab.Node, engine lab.Engine, container string, indexes ...int) {
	t.Helper()
	p := probe.Start(t, engine.Exec(container, lab.ProbePath))
	defer p.Close()
	check := func(path string, want syscall.Errno) {
		t.Helper()
		if _, err := p.Do("open %s", path); !errors.Is(err, probe.Code(want)) {
			t.Errorf("opening %s gave %v, want %s", path, err, unix.ErrnoName(want))
		}
	}
	// A simulated device has no kernel driver: ENXIO shows that the cgroup let the open through.
	const opens = syscall.ENXIO
	check("/dev/nvidiactl", opens)
	check("/dev/nvidia-uvm", opens)
	for _, card := range node.Sim.Cards() {
		path := fmt.Sprint("/dev/nvidia", card.Minor)
		if slices.Contains(indexes, card.Index) {
			check(path, opens)
			continue
		}
		check(path, syscall.ENOENT)
		var device unix.Stat_t
		lab.Check(t, unix.Stat(node.Sim.Root()+path, &device))
		mknod := lab.Start(t, engine.Exec(container, "mknod", path, "c", fmt.Sprint(unix.Major(device.Rdev)), fmt.Sprint(card.Minor)))
		if mknod.Wait() == 0 {
			check(path, syscall.EPERM)
		} else if !strings.Contains(mknod.Stderr(), "not permitted") {
			t.Error("mknod failed, but not for want of permission")
		}
	}
}

func TestOnlyTheGrantedCardsDevicesOpen(t *testing.T) {
	lab.Slow(t)
	onEach(t, lab.Engines, func(t *testing.T, name string) {
		node := lab.StartNode(t, "t4,t4,t4")
		engine := node.Engine(name)
		p := probe.Start(t, engine.Run(lab.Container{Name: "tenant", Request: lab.Request{"memory": "2Gi", "devices": "0"}}))
		checkCards(t, node, p, 0)
		checkDevices(t, node, engine, "tenant", 0)
	})
}

// An update applies the spec's device rules anew, as a systemd reload does.
func TestDevicesStillOpenAfterAnUpdate(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4,t4,t4")
	runc := node.Runc()
	probe.Start(t, runc.Run(lab.Container{Name: "tenant", Request: lab.Request{"memory": "2Gi", "gpus": "2", "devices": "0,1"}}))
	update := runc.Command("update", "--resources", "-", "tenant")
	update.Stdin = strings.NewReader("{}")
	lab.Output(t, update)
	checkDevices(t, node, runc, "tenant", 0, 1)
}
