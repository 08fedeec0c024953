package intercept

import (
	"os"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/probe"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

type nvmlMemory struct{ total, reserved, free, used uint64 }

const nvmlMemoryV2 = 2<<24 | 40

func (c *caller) nvmlDevice(index int) uint64 {
	c.t.Helper()
	c.call("nvmlInit_v2")
	return c.call("nvmlDeviceGetHandleByIndex_v2", index, out)
}

// nvml returns the second form of NVML's report, once it has checked that the first agrees.
func (c *caller) nvml(index int) nvmlMemory {
	c.t.Helper()
	device := c.nvmlDevice(index)
	v1 := c.all("nvmlDeviceGetMemoryInfo", device, make(words, 3))
	v2 := c.all("nvmlDeviceGetMemoryInfo_v2", device, words{nvmlMemoryV2, 0, 0, 0, 0})
	equal(c.t, "the first form", [3]uint64(v1), [3]uint64{v2[1], v2[3], v2[2] + v2[4]})
	return nvmlMemory{v2[1], v2[2], v2[3], v2[4]}
}

func TestEveryReportShowsTheShareAsTheCard(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		watcher := r.start()
		equal(t, "NVML's report", watcher.nvml(0), nvmlMemory{shareCap, shareCap - ceiling, ceiling, 0})

		c := r.process()
		c.alloc(100 * MiB)
		equal(t, "CUDA's total", c.call("cuDeviceTotalMem_v2", out, 0), shareCap)
		equal(t, "CUDA's report", [2]uint64(c.all("cuMemGetInfo_v2", out, out)), [2]uint64{room - 100*MiB, shareCap})
		equal(t, "NVML's report", watcher.nvml(0), nvmlMemory{shareCap, shareCap - ceiling, room - 100*MiB, contextCost + 100*MiB})
		equal(t, "the number of slots taken", len(r.accounts(0)), 1)

		c.Close()
		equal(t, "NVML's use", watcher.nvml(0).used, 0)
	})
}

func TestReportedFreeNeverExceedsTheCardsOwn(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		card := r.sim.Cards()[0]
		_, err := r.sim.Hold(0, os.Getpid(), card.Total-card.Reserved-card.Used-100*MiB, simgpu.Compute)
		lab.Check(t, err)
		equal(t, "CUDA's free", c.free(), 100*MiB)
		equal(t, "NVML's free", c.nvml(0).free, 100*MiB)
		c.refused(102 * MiB)
		r.holds(c, contextCost)

		r.limit(0).cap.Store(2 * card.Total)
		equal(t, "NVML's total", c.nvml(0).total, card.Total)
	})
}

func TestCapsFollowTheUUIDAndNotTheOrdinal(t *testing.T) {
	eachBuild(t, twoCards, func(t *testing.T, r *rig) {
		r.limit(1).cap.Store(4 * GiB)
		c := r.process()
		equal(t, "device 0's total", c.call("cuDeviceTotalMem_v2", out, 0), 4*GiB)
		equal(t, "NVML's total for that card", c.nvml(1).total, 4*GiB)
		c.alloc(4*GiB - 128*MiB - contextCost)
		c.refused(2 * MiB)
		c.context(1)
		equal(t, "device 1's free", c.free(), room)
	})
}

func TestAChangedCapHoldsAtOnce(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		c.alloc(512 * MiB)
		r.limit(0).cap.Store(256 * MiB)
		c.refused(2 * MiB)
		equal(t, "NVML's report", c.nvml(0), nvmlMemory{total: 256 * MiB, used: 256 * MiB})
		r.limit(0).cap.Store(2 * GiB)
		c.alloc(GiB)
	})
}

func TestUtilisationIsTheSharesOwn(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		neighbour := &rig{NewShare(t, r.build.libraries(t), r.sim.LibraryDir(), GPU{r.sim.Cards()[0].UUID, shareCap, contextCost}), t, r.sim, r.build}
		busy := neighbour.process()
		busy.call("cuLaunchKernel", busy.kernel(), 1, 1, 1, 1, 1, 1, 0, 0, busy.parameters(uint64(time.Hour)), 0)
		r.process()
		read := func(c *caller) uint32 { return uint32(c.call("nvmlDeviceGetUtilizationRates", c.nvmlDevice(0), out)) }
		theirs, ours := neighbour.start(), r.start()
		lab.Await(t, "the neighbour to read its own work", func() bool { return read(theirs) > 90 })
		equal(t, "the idle tenant's utilisation", read(ours), 0)
	})
}

func TestATenantSeesOnlyItsOwnProcesses(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		neighbour := &rig{NewShare(t, r.build.libraries(t), r.sim.LibraryDir(), GPU{r.sim.Cards()[0].UUID, shareCap, contextCost}), t, r.sim, r.build}
		busy := neighbour.process()
		busy.call("cuLaunchKernel", busy.kernel(), 1, 1, 1, 1, 1, 1, 0, 0, busy.parameters(uint64(time.Hour)), 0)
		own, watcher := r.process(), r.start()
		own.alloc(100 * MiB)
		device := watcher.nvmlDevice(0)
		for _, version := range []string{"", "_v2", "_v3"} {
			reply := watcher.all("nvmlDeviceGetComputeRunningProcesses"+version, device, words{4}, make(words, 2))
			equal(t, "the count, pid and memory", [3]uint64{reply[0], uint64(uint32(reply[1])), reply[2]}, [3]uint64{1, uint64(own.pid), contextCost + 100*MiB})
		}
		samples := func(c *caller) error {
			_, err := c.try("nvmlDeviceGetProcessUtilization", c.nvmlDevice(0), out, words{4}, 0)
			return err
		}
		theirs := neighbour.start()
		lab.Await(t, "the neighbour to find its own work", func() bool { return samples(theirs) == nil })
		const notFound = probe.Code(6)
		equal[error](t, "the idle tenant's answer", samples(watcher), notFound)

		r.limit(0).cap.Store(128 * MiB)
		equal(t, "the memory of a process past the total", watcher.all("nvmlDeviceGetComputeRunningProcesses", device, words{4}, make(words, 2))[2], 128*MiB)
	})
}

func TestARefusalGivesTheFractionOfTheTotalThatFits(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		r.limit(0).cap.Store(2 * GiB)
		r.limit(0).strays.Store(500*MiB - contextCost)
		c := r.process()
		c.alloc(GiB)
		c.refused(2*GiB*9/10 - GiB)
		c.alloc(2*GiB*69/100 - GiB)
		c.refused(2 * GiB / 100)
		c.said("at most 0.69 fits")
	})
}

func TestATenantIsToldWhenCUDAVisibleDevicesHidesItsCard(t *testing.T) {
	const noDevice = probe.Code(100)
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		for list, shown := range map[string]string{"1": `"1"`, "7\n\x1b[2J": `"7??[2J"`, "": "", "-1": ""} {
			cmd := r.program("caller")
			cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES="+list)
			c := startCaller(t, cmd)
			c.fails(noDevice, "cuInit", 0)
			c.fails(noDevice, "cuInit", 0)
			if shown != "" {
				c.said("CUDA_VISIBLE_DEVICES="+shown, "has 1", "from 0")
			} else {
				c.Close()
				equal(t, "what is said of a card hidden on purpose", c.Stderr(), "")
			}
		}
	})
}
