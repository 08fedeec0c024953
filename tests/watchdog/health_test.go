package watchdog

import (
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestLostOrHungCardTakesNoSharesAndTheOthersStayUsableAndWatched(t *testing.T) {
	t.Parallel()
	for name, health := range map[string]simgpu.Health{"lost": simgpu.Lost, "hung": simgpu.Hung} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			node := lab.StartNode(t, "rtx6000,t4")
			runc := node.Runc()
			onSick := run(t, runc, "on-sick", lab.Request{"memory": "1Gi", "devices": "0"})
			onSick.Context(0)
			node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = health })
			lab.Await(t, "the card to be unhealthy", func() bool { return !node.Status().GPUs[0].Healthy })
			lab.CheckHas(t, node.Events(client.EventUnhealthy)[0].Message, "GPU 0", "dmesg")

			lab.Fails(t, runc.Run(lab.Container{Request: lab.Request{"memory": "1Gi", "devices": "0"}}), "GPU 0", "unhealthy")
			rogue, pid := run(t, runc, "on-sound", memory("1Gi")).rogue()
			overrun(t, rogue, GiB)
			checkKills(t, node, pid)
			if layers := shareOf(t, node, "on-sick").Layers; slices.Contains(layers, client.LayerWatchdog) {
				t.Errorf("status says that the sick card's share is held by %v", layers)
			}

			node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Healthy })
			lab.Await(t, "the card to be well", func() bool { return node.Status().GPUs[0].Healthy })
			rogue, _ = onSick.rogue()
			overrun(t, rogue, GiB)
		})
	}
}

func TestDaemonStartsWithACardLost(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "rtx6000,t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].Health = simgpu.Lost })
	node.StartDaemon()
	rogue, _ := run(t, node.Runc(), "tenant", memory("1Gi")).rogue()
	overrun(t, rogue, GiB)
	if gpus := node.Status().GPUs; gpus[0].Healthy || !gpus[1].Healthy {
		t.Errorf("the cards are %+v", gpus)
	}
}

func TestCardThatCannotTellItsMemoryRunsOnAConfiguredCapacity(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoDeviceMemory = true })
	node.StartDaemon()
	runc := node.Runc()
	lab.Fails(t, runc.Run(lab.Container{Request: memory("1Gi")}), "set capacity in the config")

	node.StopDaemon()
	node.Configure(`capacity = "8Gi"`)
	node.StartDaemon()
	tenant := run(t, runc, "tenant", memory("50%"))
	if total := tenant.Context(0).MemInfo().Total; total != 4*GiB {
		t.Errorf("the cap is %d MiB", total/MiB)
	}
	lab.Fails(t, runc.Run(lab.Container{Request: memory("5Gi")}), "4Gi free of 8Gi")
	rogue, _ := tenant.rogue()
	overrun(t, rogue, 4*GiB)
}
