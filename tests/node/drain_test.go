package node

import (
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestRoomIsHandedOnOnlyOnceTheDriverHasFreedIt(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ exec, unlisted, restart, outsider bool }{
		"container":                    {},
		"exec":                         {exec: true},
		"that NVML no longer lists":    {unlisted: true},
		"over a restart of the daemon": {restart: true},
		"from a process with no share": {outsider: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "t4")
			node.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay, k.HideDead = 4*time.Second, c.unlisted })
			runc := node.Runc()
			start := func(name string) *probe.Probe {
				if c.exec {
					return probe.Start(t, node.Exec(memory("12Gi"))).Context(0)
				}
				return run(t, runc, name, memory("12Gi"))
			}
			var first *probe.Probe
			if c.outsider {
				first = probe.Start(t, node.Command(lab.Built(t, "test/probe"))).Context(0)
			} else {
				first = start("first")
			}
			first.Alloc(11 * GiB)
			node.Status() // so that the daemon has seen it
			if c.restart {
				node.KillDaemon()
			}
			first.Close()
			if c.restart {
				node.StartDaemon()
			}
			start("second").Alloc(11 * GiB)
		})
	}
}

func TestDrainingShareStaysBookedAndDelaysNobodyWhoFitsBesideIt(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.ReturnDelay = time.Hour })
	runc := node.Runc()
	first := run(t, runc, "first", memory("8Gi"))
	first.Alloc(GiB)
	node.Status()
	first.Close()
	run(t, runc, "beside", memory("4Gi"))
	if status := node.Status(); status.Shares[0].State != client.StateDraining || status.GPUs[0].Booked != 12*GiB {
		t.Errorf("the first share is %s, and %v is booked", status.Shares[0].State, status.GPUs[0].Booked)
	}
	lab.Fails(t, node.CLI("set", "first", "--memory", "1Gi"), "has ended")
	lab.Fails(t, runc.Run(lab.Container{Request: memory("13Gi")}), "free of")
}
