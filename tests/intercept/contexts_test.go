package intercept

import (
	"testing"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// fillContext takes 8Mi in each way that dies with a context, and 64Mi that outlives it.
func (c *caller) fillContext() (mortal, immortal uint64) {
	c.t.Helper()
	c.alloc(6 * MiB)
	c.alloc(100)
	c.call("cuMemAllocManaged", out, 8*MiB, attachGlobal)
	c.call("cuArrayCreate_v2", out, words{1024, 2048, pair(floats, 1)})
	c.create(32 * MiB)
	c.call("cuMemAllocAsync", out, 32*MiB, 0)
	return 24 * MiB, 64 * MiB
}

func TestDestroyingAContextFreesWhatItAloneHeld(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		c.alloc(100)
		base := uint64(contextCost + 2*MiB)
		for _, way := range []struct {
			create, destroy string
			args            []any
		}{
			{"cuCtxCreate_v2", "cuCtxDestroy_v2", []any{out, 0, 0}},
			{"cuCtxCreate_v3", "cuCtxDestroy", []any{out, 0, 0, 0, 0}},
			{"cuCtxCreate_v4", "cuCtxDetach", []any{out, 0, 0, 0}},
		} {
			context := c.call(way.create, way.args...)
			mortal, immortal := c.fillContext()
			base += immortal
			r.holds(c, base+contextCost+mortal)
			c.call(way.destroy, context)
			r.holds(c, base)
		}
	})
}

func TestOnlyTheLastReleaseOrAResetEndsThePrimaryContext(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		c.context(0)
		mortal, immortal := c.fillContext()
		c.call("cuDevicePrimaryCtxRelease_v2", 0)
		r.holds(c, contextCost+mortal+immortal)
		c.call("cuDevicePrimaryCtxRelease_v2", 0)
		r.holds(c, immortal)
		c.fails(invalidContext, "cuDevicePrimaryCtxRelease_v2", 0)

		c.context(0)
		c.fillContext()
		c.call("cuDevicePrimaryCtxReset_v2", 0)
		r.holds(c, 2*immortal)
		c.context(0)
		c.alloc(room - 2*immortal)
		r.holds(c, ceiling)
	})
}

func TestAContextThatDoesNotFitIsRefusedUntilItDoes(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		first, second := r.process(), r.start()
		address := first.alloc(room - contextCost + 2*MiB)
		second.call("cuInit", 0)
		second.fails(outOfMemory, "cuDevicePrimaryCtxRetain", out, 0)
		second.fails(outOfMemory, "cuCtxCreate_v2", out, 0, 0)
		r.holds(second, 0)
		first.context(0)

		first.call("cuMemFree_v2", address)
		second.context(0)
		r.holds(second, contextCost)
		second.said("a CUDA context of 64Mi")
	})
}

func TestAContextThatTheDriverRefusesCostsNothing(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		r.sim.Tune(func(k *simgpu.Knobs) { k.SetContextCost(100 * GiB) })
		c := r.start()
		c.call("cuInit", 0)
		c.fails(outOfMemory, "cuDevicePrimaryCtxRetain", out, 0)
		r.holds(c, 0)
		equal(t, "the stamp's last bit", r.accounts(0)[0].stamp%2, 0)
	})
}

// The runtime can make the primary context through the driver's private tables.
func TestAContextMadeBehindOurBackIsCountedAtItsFirstUse(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.start()
		c.call("cuInit", 0)
		retain, _ := c.symbol("cuDevicePrimaryCtxRetain", r.path("driver/libcuda.so"))
		c.call("cuCtxSetCurrent", c.call(retain, out, 0))
		equal(t, "free memory", c.free(), room)
		c.context(0)
		c.alloc(8 * MiB)
		r.holds(c, contextCost+8*MiB)
		c.call("cuDevicePrimaryCtxReset_v2", 0)
		r.holds(c, 0)
	})
}

func TestAGPUOutsideTheShareGivesNoContextOrMemory(t *testing.T) {
	eachBuild(t, twoCards, func(t *testing.T, r *rig) {
		cards := r.sim.Cards()
		r.Share = NewShare(t, r.build.libraries(t), r.sim.LibraryDir(), GPU{cards[0].UUID, shareCap, contextCost})
		inside, outside := cards[0].Ordinal, cards[1].Ordinal
		c := r.start()
		c.context(inside)
		c.fails(notPermitted, "cuDevicePrimaryCtxRetain", out, outside)
		c.fails(notPermitted, "cuCtxCreate_v2", out, 0, outside)
		c.fails(notPermitted, "cuMemCreate", out, 2*MiB, properties(pinned, onDevice, outside), 0)
		pool := c.call("cuMemPoolCreate", out, properties(pinned, onDevice, outside))
		c.fails(notPermitted, "cuMemAllocFromPoolAsync", out, 2*MiB, pool, 0)
		equal(t, "what it holds there", r.truth(1, c.pid), 0)
		equal(t, "the other card's total", c.nvml(1).total, cards[1].Total)
		c.said("not part of share test-share")
	})
}
