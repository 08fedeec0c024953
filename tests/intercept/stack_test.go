package intercept

import (
	"fmt"
	"testing"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

const (
	stackLimit, printfLimit, heapLimit, syncDepthLimit, pendingLimit = 0, 1, 2, 3, 4

	// Each KiB of stack above the first takes this much of an H100.
	stackStep = 132 * 2048 * KiB
	// Kernels that need these grow the stack by one step, and by more than the cap.
	fittingStack, hugeStack = 2 * KiB, 6 * KiB
)

var h100 = simgpu.Config{Models: "h100"}

// function gives a CUfunction that needs that much stack for each thread.
func (c *caller) function(stack int) uint64 {
	c.t.Helper()
	return c.call("cuModuleGetFunction", out, c.call("cuModuleLoadData", out, fmt.Sprint("local=", stack)), "any")
}

// libraryKernel gives a CUkernel, which belongs to no context.
func (c *caller) libraryKernel(stack int) uint64 {
	c.t.Helper()
	return c.call("cuLibraryGetKernel", out, c.call("cuLibraryLoadData", out, fmt.Sprint("local=", stack)), "any")
}

var oneThread = pair(1, 1)

func kernelNode(f uint64) words { return words{f, oneThread, oneThread, oneThread} }

// graphOf gives a graph with one kernel, and its node.
func (c *caller) graphOf(f uint64) (graph, node uint64) {
	c.t.Helper()
	graph = c.call("cuGraphCreate", out, 0)
	return graph, c.call("cuGraphAddKernelNode_v2", out, graph, 0, 0, kernelNode(f))
}

// launchesOf gives every way to run a kernel once. Each returns the first error.
func launchesOf(c *caller) map[string]func(f uint64) error {
	try := func(name string, args ...any) error {
		_, err := c.try(name, args...)
		return err
	}
	stream := c.stream()
	runGraph := func(graph uint64) error {
		exec, err := c.try("cuGraphInstantiateWithFlags", out, graph, 0)
		if err != nil {
			return err
		}
		return try("cuGraphLaunch", exec[0], stream)
	}
	updating := func(update func(exec, node, f uint64) error) func(uint64) error {
		return func(f uint64) error {
			graph, node := c.graphOf(c.function(0))
			exec := c.instantiate(graph)
			if err := update(exec, node, f); err != nil {
				return err
			}
			return try("cuGraphLaunch_ptsz", exec, 0)
		}
	}
	ways := map[string]func(uint64) error{
		"cuLaunch":          func(f uint64) error { return try("cuLaunch", f) },
		"cuLaunchGrid":      func(f uint64) error { return try("cuLaunchGrid", f, 1, 1) },
		"cuLaunchGridAsync": func(f uint64) error { return try("cuLaunchGridAsync", f, 1, 1, stream) },
		"several devices": func(f uint64) error {
			return try("cuLaunchCooperativeKernelMultiDevice", append(kernelNode(f), 0, stream), 1, 0)
		},
		"a captured graph": func(f uint64) error {
			c.call("cuStreamBeginCapture_v2", stream, captureGlobal)
			c.call("cuLaunchKernel", f, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)
			return runGraph(c.call("cuStreamEndCapture", stream, out))
		},
		"a child graph": func(f uint64) error {
			child, _ := c.graphOf(f)
			graph := c.call("cuGraphCreate", out, 0)
			c.call("cuGraphAddChildGraphNode", out, graph, 0, 0, child)
			return runGraph(graph)
		},
		"an updated graph": updating(func(exec, _, f uint64) error {
			graph, _ := c.graphOf(f)
			return try("cuGraphExecUpdate_v2", exec, graph, out)
		}),
		"an updated kernel node": updating(func(exec, node, f uint64) error {
			return try("cuGraphExecKernelNodeSetParams_v2", exec, node, kernelNode(f))
		}),
		"an updated node": updating(func(exec, node, f uint64) error {
			return try("cuGraphExecNodeSetParams", exec, node, append(words{0, 0}, kernelNode(f)...))
		}),
	}
	for _, suffix := range []string{"", "_ptsz"} {
		for _, name := range []string{"cuLaunchKernel" + suffix, "cuLaunchCooperativeKernel" + suffix} {
			ways[name] = func(f uint64) error { return try(name, f, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0) }
		}
		ways["cuLaunchKernelEx"+suffix] = func(f uint64) error {
			return try("cuLaunchKernelEx"+suffix, words{oneThread, oneThread, oneThread}, f, 0, 0)
		}
	}
	return ways
}

func TestStackGrowthIsChargedOrRefusedOnEveryRoute(t *testing.T) {
	eachBuild(t, h100, func(t *testing.T, r *rig) {
		c := r.process()
		for kind, kernel := range map[string]func(int) uint64{"CUfunction": c.function, "CUkernel": c.libraryKernel} {
			for name := range launchesOf(c) {
				c.call("cuDevicePrimaryCtxReset_v2", 0)
				c.context(0)
				launch, what := launchesOf(c)[name], fmt.Sprint("the result for a ", kind, " by ", name)
				equal(t, what, launch(kernel(hugeStack)), error(outOfMemory))
				r.holds(c, contextCost)
				for range 2 {
					equal(t, what, launch(kernel(fittingStack)), nil)
					r.holds(c, contextCost+stackStep)
				}
			}
		}
		c.said("a kernel's stack of 1320Mi")
	})
}

func TestAStackMayFillTheCapAndGrownOnesNeedNoMoreRoom(t *testing.T) {
	eachBuild(t, h100, func(t *testing.T, r *rig) {
		c := r.process()
		launch := launchesOf(c)["cuLaunchKernel"]
		c.alloc(shareCap - contextCost - stackStep)
		equal(t, "a stack that ends at the cap", launch(c.function(fittingStack)), nil)
		r.holds(c, shareCap)
		equal(t, "another kernel like it", launch(c.libraryKernel(fittingStack)), nil)
		equal(t, "a larger one", launch(c.function(fittingStack+16)), error(outOfMemory))
	})
}

func TestAGraphIsCheckedAgainWhenItIsLaunched(t *testing.T) {
	eachBuild(t, h100, func(_ *testing.T, r *rig) {
		c := r.process()
		graph, _ := c.graphOf(c.function(fittingStack))
		exec := c.instantiate(graph)
		address := c.alloc(room)
		c.fails(outOfMemory, "cuGraphLaunch", exec, 0)
		c.fails(outOfMemory, "cuGraphUpload", exec, 0)
		c.call("cuMemFree_v2", address)
		c.call("cuGraphUpload", exec, 0)
		r.holds(c, contextCost+stackStep)
	})
}

func TestAKernelIsCheckedAgainWhenItsHandleOrTheLimitChanges(t *testing.T) {
	eachBuild(t, h100, func(t *testing.T, r *rig) {
		c := r.process()
		launch := launchesOf(c)["cuLaunchKernel"]
		module := c.call("cuModuleLoadData", out, "any")
		small := c.call("cuModuleGetFunction", out, module, "any")
		equal(t, "a small kernel", launch(small), nil)
		c.call("cuModuleUnload", module)
		equal(t, "the next kernel's handle", c.function(hugeStack), small)
		equal(t, "that kernel", launch(small), error(outOfMemory))

		usual := c.function(KiB)
		equal(t, "a kernel that fits the default", launch(usual), nil)
		c.call("cuCtxSetLimit", stackLimit, 0)
		c.alloc(room)
		equal(t, "the same with no stack and no room", launch(usual), error(outOfMemory))
	})
}

func TestAContextsLimitsAreChargedOrRefused(t *testing.T) {
	eachBuild(t, h100, func(t *testing.T, r *rig) {
		c := r.process()
		for limit, value := range map[int]uint64{
			stackLimit: hugeStack, printfLimit: GiB, heapLimit: GiB, syncDepthLimit: 24, pendingLimit: 1 << 20,
		} {
			c.fails(outOfMemory, "cuCtxSetLimit", limit, value)
		}
		c.fails(outOfMemory, "cuCtxSetLimit", heapLimit, all)
		r.holds(c, contextCost)
		equal(t, "the heap's limit", c.call("cuCtxGetLimit", out, heapLimit), 8*MiB)

		c.call("cuCtxSetLimit", stackLimit, fittingStack)
		c.call("cuCtxSetLimit", heapLimit, 108*MiB)
		c.call("cuCtxSetLimit", printfLimit, 11*MiB)
		r.holds(c, contextCost+stackStep+110*MiB)
		equal(t, "a kernel within that stack", launchesOf(c)["cuLaunch"](c.function(fittingStack)), nil)
		r.holds(c, contextCost+stackStep+110*MiB)
		c.said("a context's limit")
	})
}

func TestPastItsCapATenantGetsNoMoreMemoryAndItsLaunchesGoOn(t *testing.T) {
	eachBuild(t, h100, func(t *testing.T, r *rig) {
		c := r.process()
		address := c.alloc(room)
		code := c.call("cuModuleGetFunction", out, c.call("cuModuleLoadData", out, fmt.Sprint("code=", 360*MiB)), "any")
		launch := launchesOf(c)["cuLaunchKernel"]
		equal(t, "the launch that loads the code", launch(code), nil)
		r.measured(0, 0).Store(r.accounts(0)[0].stamp<<stampShift | (contextCost+360*MiB)/unseenUnit)
		r.holds(c, ceiling+360*MiB)

		c.refused(1)
		c.fails(outOfMemory, "cuMemAllocAsync", out, 1, 0)
		equal(t, "CUDA's report", [2]uint64(c.all("cuMemGetInfo_v2", out, out)), [2]uint64{0, shareCap})
		equal(t, "NVML's report", c.nvml(0), nvmlMemory{total: shareCap, used: shareCap})
		equal(t, "the next launch", launch(code), nil)
		c.call("cuMemFree_v2", address)
		equal(t, "free memory", c.free(), room-360*MiB)
	})
}

func TestALocalityDomainIsChargedToItsDevice(t *testing.T) {
	const localityDomain, secondDomain = 6, 1 << 8
	eachBuild(t, twoCards, func(t *testing.T, r *rig) {
		c := r.process()
		place := properties(pinned, localityDomain, 1|secondDomain)
		c.fails(outOfMemory, "cuMemCreate", out, 2*GiB, place, 0)
		pool := c.call("cuMemPoolCreate", out, place)
		c.fails(outOfMemory, "cuMemAllocFromPoolAsync", out, 2*GiB, pool, 0)
		c.call("cuMemCreate", out, 64*MiB, place, 0)
		c.call("cuMemAllocFromPoolAsync", out, 32*MiB, pool, 0)
		r.holds(c, 96*MiB)

		const unknownType = 99
		c.fails(outOfMemory, "cuMemCreate", out, 2*GiB, properties(pinned, unknownType, 0), 0)
		equal(t, "the refusals", r.refusals(), 3)
	})
}
