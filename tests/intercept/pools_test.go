package intercept

import "testing"

func TestIdlePoolMemoryStaysChargedButIsGivenBackBeforeARefusal(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		pool := c.pool()
		c.call("cuMemFreeAsync", c.call("cuMemAllocFromPoolAsync", out, 512*MiB, pool, 0), 0)
		c.call("cuCtxSynchronize")
		r.holds(c, contextCost+512*MiB)
		c.alloc(room)
		r.holds(c, ceiling)
	})
}

func TestAPoolReusesWhatWasFreedEvenInAFullShare(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		const hour = 3600e9
		c := r.process()
		stream := c.stream()
		c.work(stream, hour)
		for range 3 {
			c.call("cuMemFreeAsync", c.call("cuMemAllocAsync", out, room, stream), stream)
			r.holds(c, ceiling)
		}
		equal(t, "the count of refusals", r.refusals(), 0)
	})
}

func TestAPoolThatGrowsByMoreThanFitsIsMadeToGiveItBack(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		c.alloc(room - 16*MiB)
		c.fails(outOfMemory, "cuMemAllocAsync", out, 8*MiB, 0)
		r.holds(c, ceiling-16*MiB)
	})
}

func TestOthersLearnThatAPoolShrankAtAnySynchronisation(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		stream, event := c.stream(), c.call("cuEventCreate", out, 0)
		for name, arg := range map[string]uint64{
			"cuCtxSynchronize": 0, "cuStreamSynchronize": stream, "cuStreamSynchronize_ptsz": stream, "cuEventSynchronize": event,
		} {
			c.call("cuMemFreeAsync", c.call("cuMemAllocAsync", out, 512*MiB, stream), stream)
			c.call("cuEventRecord", event, stream)
			r.holds(c, contextCost+512*MiB)
			c.call(name, arg)
			r.holds(c, contextCost)
		}
	})
}

func TestADestroyedPoolIsChargedUntilItsLastAllocationIsFreed(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		pool := c.pool()
		address := c.call("cuMemAllocFromPoolAsync", out, 256*MiB, pool, 0)
		c.call("cuMemPoolDestroy", pool)
		r.holds(c, contextCost+256*MiB)
		c.call("cuMemFree_v2", address)
		r.holds(c, contextCost)
	})
}

func TestHostPoolsCostNothingAndManagedOnesAreCharged(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		host := c.call("cuMemPoolCreate", out, properties(pinned, onHostNUMA, 0))
		c.call("cuMemAllocFromPoolAsync", out, 2*shareCap, host, 0)
		r.holds(c, contextCost)

		pool := c.call("cuMemPoolCreate", out, properties(managed, onDevice, 0))
		c.call("cuMemAllocFromPoolAsync", out, 512*MiB, pool, 0)
		c.fails(outOfMemory, "cuMemAllocFromPoolAsync", out, 512*MiB, pool, 0)
		r.holds(c, contextCost+512*MiB)
		equal(t, "managed memory", r.accounts(0)[0].managed, 512*MiB)
	})
}

func TestAsyncMemoryIsChargedToTheDeviceOfItsStreamOrPool(t *testing.T) {
	eachBuild(t, twoCards, func(t *testing.T, r *rig) {
		c := r.start()
		c.context(1)
		stream := c.stream()
		context := c.context(0)
		c.call("cuMemAllocAsync", out, 64*MiB, stream)
		c.call("cuMemAllocFromPoolAsync", out, 64*MiB, c.call("cuDeviceGetDefaultMemPool", out, 1), 0)
		r.holds(c, contextCost+128*MiB)
		equal(t, "the other GPU's charge", r.charge(1, c.pid), contextCost)
		equal(t, "the current context", c.call("cuCtxGetCurrent", out), context)
	})
}

func TestCaptureSurvivesOurOwnCallsAndChargesNothing(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		pool, stream := c.pool(), c.stream()
		c.call("cuMemFreeAsync", c.call("cuMemAllocFromPoolAsync", out, 512*MiB, pool, 0), 0)
		c.call("cuCtxSynchronize")

		c.call("cuStreamBeginCapture_v2", stream, captureGlobal)
		c.call("cuMemFreeAsync", c.call("cuMemAllocAsync", out, 2*shareCap, stream), stream)
		c.free()
		// PyTorch's expandable segments grow during capture. This one makes us trim the pool.
		c.call("cuMemCreate", out, 768*MiB, properties(pinned, onDevice, 0), 0)
		c.call("cuStreamEndCapture", stream, out)
		r.holds(c, contextCost+768*MiB)
	})
}

func TestGraphsThatTakeTurnsShareTheirMemoryInAFullShare(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		first, second := c.instantiate(c.captureAllocation(768*MiB)), c.instantiate(c.captureAllocation(768*MiB))
		r.holds(c, contextCost)
		for _, graph := range []uint64{first, first, second, first} {
			c.call("cuGraphLaunch", graph, 0)
			c.call("cuCtxSynchronize")
			r.holds(c, contextCost+768*MiB)
		}
		c.alloc(room)
		c.fails(outOfMemory, "cuGraphLaunch", first, 0)
		r.holds(c, ceiling)
	})
}

func TestAGraphNeedsItsPeakAndNotTheSumOfItsAllocations(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		stream := c.stream()
		c.call("cuStreamBeginCapture_v2", stream, captureGlobal)
		for range 4 {
			c.call("cuMemFreeAsync", c.call("cuMemAllocAsync", out, 512*MiB, stream), stream)
		}
		c.call("cuGraphLaunch", c.instantiate(c.call("cuStreamEndCapture", stream, out)), stream)
		r.holds(c, contextCost+512*MiB)
	})
}

func TestUploadingAGraphIsChargedLikeLaunchingIt(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		c := r.process()
		large := c.captureAllocation(shareCap)
		for _, suffix := range []string{"", "_ptsz"} {
			c.fails(outOfMemory, "cuGraphInstantiateWithParams"+suffix, out, large, words{uploadFlag})
			graph := c.instantiate(large)
			c.fails(outOfMemory, "cuGraphUpload"+suffix, graph, 0)
			c.call("cuGraphExecDestroy", graph)
		}
		r.holds(c, contextCost)
		c.call("cuGraphUpload", c.instantiate(c.captureAllocation(128*MiB)), 0)
		r.holds(c, contextCost+128*MiB)
		c.call("cuGraphInstantiateWithParams", out, c.captureAllocation(256*MiB), words{uploadFlag})
		r.holds(c, contextCost+256*MiB)
	})
}
