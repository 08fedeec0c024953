package intercept

import (
	"testing"

	"gpu-shared.io/gpu-shared/tests/probe"
)

const (
	invalidValue   = probe.Code(1)
	invalidContext = probe.Code(201)
)

func TestAllThatIsReportedFreeCanBeHadAndNoMore(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		equal(t, "free memory", c.free(), room)
		c.refused(room + 1)
		whole := c.alloc(room)
		c.refused(1)
		r.holds(c, ceiling)
		c.call("cuMemFree_v2", whole)
		c.alloc(room)
	})
}

func TestAllocationsAreChargedAsTheDriverRoundsThem(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		c.alloc(2*MiB + 1)
		r.holds(c, contextCost+4*MiB)
		first, second := c.alloc(100), c.alloc(100)
		r.holds(c, contextCost+6*MiB)
		c.call("cuMemFree_v2", first)
		r.holds(c, contextCost+6*MiB)
		c.call("cuMemFree_v2", second)
		r.holds(c, contextCost+4*MiB)
	})
}

func TestASmallBufferFitsAFullShareIfItsBlockHasRoom(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		c.alloc(MiB)
		c.alloc(room - 2*MiB)
		c.alloc(MiB)
		c.refused(MiB)
		r.holds(c, ceiling)
	})
}

func TestSizesThatOverflowAreRefused(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		for _, bytes := range []uint64{all, all - MiB, 1 << 63} {
			c.refused(bytes)
			c.fails(outOfMemory, "cuMemAllocAsync", out, bytes, 0)
			c.fails(outOfMemory, "cuMemCreate", out, bytes, properties(pinned, onDevice, 0), 0)
		}
		c.fails(outOfMemory, "cuMemAllocPitch_v2", out, out, 1<<32, 1<<32, 4)
		c.fails(outOfMemory, "cuMipmappedArrayCreate", out, words{1 << 31, 1 << 31, 1 << 31, pair(floats, 4)}, 1<<31)
		r.holds(c, contextCost)
	})
}

func TestTheDriversOwnErrorsComeThroughAndCostNothing(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		address := c.alloc(8 * MiB)
		c.fails(invalidValue, "cuMemAlloc_v2", out, 0)
		c.fails(invalidValue, "cuMemAlloc_v2", 0, 8*MiB)
		c.fails(invalidValue, "cuMemCreate", out, 2*MiB, 0, 0)
		c.fails(invalidValue, "cuArrayCreate_v2", out, 0)
		c.fails(invalidValue, "cuMemFree_v2", address+512)
		c.on(1).fails(invalidContext, "cuMemAlloc_v2", out, 8*MiB)
		r.holds(c, contextCost+8*MiB)

		c.call("cuMemFree_v2", address)
		c.fails(invalidValue, "cuMemFree_v2", address)
		r.holds(c, contextCost)
		equal(t, "the count of refusals", r.refusals(), 0)
		equal(t, "busy", r.accounts(0)[0].busy, 0)
	})
}

func TestABufferFreedOnAStreamStaysChargedUntilTheStreamGetsThere(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		const hour = 3600e9
		c := r.process()
		idle, busy := c.stream(), c.stream()
		c.call("cuMemFreeAsync", c.alloc(512*MiB), idle)
		c.call("cuStreamSynchronize", idle)
		r.holds(c, contextCost)

		address := c.alloc(512 * MiB)
		c.work(busy, hour)
		c.call("cuMemFreeAsync", address, busy)
		c.refused(512 * MiB)
		equal(t, "the charge", r.charge(0, c.pid), contextCost+512*MiB)
	})
}
