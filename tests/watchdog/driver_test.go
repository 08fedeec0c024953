package watchdog

import (
	"os"
	"slices"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

func TestWorkersThatKeepAVictimsMemoryGoTooAndNoOthers(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.ForksKeepMemory = true })
	tenant := run(t, node.Runc(), "tenant", memory("1Gi"))
	innocent := tenant.Context(0).Must("fork")[0]
	rogue, pid := tenant.rogue()
	rogue.Must("fork")
	rogue.Must("fork")
	_, _ = rogue.Do("alloc %d", 4*GiB) // it may not live to answer
	lab.Await(t, "the victim's memory to come back", func() bool {
		return len(node.Events(client.EventKill)) > 0 && node.Sim.Cards()[0].Process(pid).Memory == 0
	})
	kills := node.Events(client.EventKill)
	if len(kills) != 3 || kills[0].Process.PID != pid {
		t.Fatalf("the kills are %+v", kills)
	}
	lab.CheckHas(t, kills[1].Message, "inherited the driver's descriptors")
	tenant.Must("open /proc/%s/comm", innocent)
}

func TestCardThatNeedsAResetIsWithheldThoughNVMLAnswers(t *testing.T) {
	t.Parallel()
	for cause, oldDriver := range map[string]bool{"the driver says that it needs a reset": false, "Xid error 48": true} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			node := lab.NewNode(t, "rtx6000,t4")
			node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoRecoveryField = oldDriver })
			node.StartDaemon()
			runc := node.Runc()
			lab.Check(t, node.Sim.RaiseXid(0, 13)) // a program's own fault
			if !node.Status().GPUs[0].Healthy {
				t.Fatal("the card is withheld too early")
			}
			node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NeedsReset = true })
			if got := run(t, runc, "tenant", memory("1Gi")).Context(0).UUIDs(); got[0] != node.Sim.Cards()[1].UUID {
				t.Errorf("the tenant got %v", got)
			}
			lab.CheckHas(t, node.Events(client.EventUnhealthy)[0].Message, "GPU 0", cause, "--gpu-reset -i 0")
		})
	}
}

func TestCardInExclusiveModeGetsOneShare(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].ComputeMode = simgpu.ExclusiveProcess })
	runc := node.Runc()
	run(t, runc, "first", memory("1Gi"))
	lab.Fails(t, runc.Run(lab.Container{Request: memory("1Gi")}), "EXCLUSIVE_PROCESS", "nvidia-smi -i 0 -c DEFAULT")
}

func TestMemoryOfNoListedProcessCountsAtPlacementAndIsAnEvent(t *testing.T) {
	t.Parallel()
	node := lab.NewNode(t, "t4")
	hold(t, node, 0, os.Getpid(), 12*GiB, simgpu.Unlisted)
	lab.Fails(t, node.Exec(memory("8Gi")), "hold 12Gi")
	node.StartDaemon()
	lab.Fails(t, node.Runc().Run(lab.Container{Request: memory("8Gi")}), "hold 12Gi")
	lab.Await(t, "the event", func() bool { return len(node.Events(client.EventUnlisted)) > 0 })
	if gpu := node.Status().GPUs[0]; gpu.Unlisted != 12*share.GiB {
		t.Errorf("the card is %+v", gpu)
	}
}

func TestWatchdogWithNoFiguresSaysSoAndTheLibraryHoldsTheCap(t *testing.T) {
	t.Parallel()
	for cause, plant := range map[string]func(*simgpu.Node){
		"without their memory": func(sim *simgpu.Node) { sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].NoProcessMemory = true }) },
		"does not list":        func(sim *simgpu.Node) { sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].ListError = 3 }) },
		"535.43 to 535.86":     func(sim *simgpu.Node) { _ = sim.UpgradeDriver("535.54.03") },
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			node := lab.NewNode(t, "t4")
			plant(node.Sim)
			node.StartDaemon()
			tenant := run(t, node.Runc(), "tenant", memory("2Gi"))
			tenant.Context(0).Alloc(GiB)
			tenant.Refused(GiB)
			if layers := shareOf(t, node, "tenant").Layers; !slices.Equal(layers, []client.Layer{client.LayerLibrary}) {
				t.Errorf("status says that the share is held by %v", layers)
			}
			lab.CheckHas(t, node.Status().GPUs[0].Unwatched, cause)
			lab.CheckHas(t, node.Events(client.EventUnwatched)[0].Message, "GPU 0", cause)
			checkKills(t, node)
		})
	}
}

func TestStatusDoesNotClaimTheLibraryForAProcessThatGoesAroundIt(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	run(t, node.Runc(), "tenant", memory("1Gi")).rogue()
	if layers := shareOf(t, node, "tenant").Layers; !slices.Equal(layers, []client.Layer{client.LayerWatchdog}) {
		t.Errorf("status says that the share is held by %v", layers)
	}
}

func TestDaemonSurvivesUtilisationSamplesThatGrowBetweenTwoCalls(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4")
	node.Sim.Tune(func(k *simgpu.Knobs) { k.Cards[0].SampleGrowth = 3 })
	tenant := run(t, node.Runc(), "tenant", lab.Request{"memory": "1Gi", "compute-limit": "10"})
	tenant.Context(0)
	for start := time.Now(); time.Since(start) < 2*time.Second; {
		tenant.Must("spin %d", 50*time.Millisecond)
	}
	node.StopDaemon()
}

func TestDriverWithOnlyTheOldMemoryCallIsServed(t *testing.T) {
	t.Parallel()
	node := lab.StartNode(t, "t4", func(c *simgpu.Config) { c.Without = []string{"nvmlDeviceGetMemoryInfo_v2"} })
	if bare := probe.Start(t, node.Command(lab.Built(t, "test/probe"))).NVML(0); bare.Total != 16*GiB {
		t.Errorf("NVML reports %+v", bare)
	}
	tenant := probe.Start(t, node.Exec(memory("2Gi")))
	if capped := tenant.NVML(0); capped.Total != 2*GiB {
		t.Errorf("NVML reports %+v in the share", capped)
	}
	if gpu := node.Status().GPUs[0]; gpu.Free > 15936*share.MiB {
		t.Errorf("the driver's own memory counts as free: %+v", gpu)
	}
}
