package intercept

import (
	"errors"
	"strings"
	"testing"
)

// A route takes memory in one way. If it succeeds, release gives it all back to the card.
type route func(c *caller, bytes uint64) (release func(), err error)

// simple is a route of one call, which gives its result in its first argument, and one to undo it.
func simple(take, give string, args func(bytes uint64) []any) route {
	return func(c *caller, bytes uint64) (func(), error) {
		got, err := c.try(take, append([]any{out}, args(bytes)...)...)
		return func() { c.call(give, got[0]) }, err
	}
}

func fromPool(take string, ownPool bool) route {
	return func(c *caller, bytes uint64) (func(), error) {
		args := []any{out, bytes, 0}
		var pool uint64
		if ownPool {
			pool = c.pool()
			args = []any{out, bytes, pool, 0}
		}
		got, err := c.try(take, args...)
		return func() {
			c.call("cuMemFreeAsync", got[0], 0)
			c.call("cuCtxSynchronize")
			if ownPool {
				c.call("cuMemPoolDestroy", pool)
			}
		}, err
	}
}

// inGraph is a route through a graph that keeps its allocation, so that no other can share it.
func inGraph(start func(c *caller, graph uint64) error) route {
	return func(c *caller, bytes uint64) (func(), error) {
		stream := c.stream()
		c.call("cuStreamBeginCapture_v2", stream, captureGlobal)
		address := c.call("cuMemAllocAsync", out, bytes, stream)
		err := start(c, c.call("cuStreamEndCapture", stream, out))
		return func() {
			c.call("cuMemFreeAsync", address, 0)
			c.call("cuCtxSynchronize")
			c.call("cuDeviceGraphMemTrim", 0)
		}, err
	}
}

func launched(launch string) route {
	return inGraph(func(c *caller, graph uint64) error {
		_, err := c.try(launch, c.instantiate(graph), 0)
		return err
	})
}

func justBytes(bytes uint64) []any { return []any{bytes} }

var routes = map[string]route{
	"plain":   simple("cuMemAlloc_v2", "cuMemFree_v2", justBytes),
	"managed": simple("cuMemAllocManaged", "cuMemFree_v2", func(n uint64) []any { return []any{n, attachGlobal} }),
	"pitched": simple("cuMemAllocPitch_v2", "cuMemFree_v2", func(n uint64) []any { return []any{out, 1000, n / 1024, 4} }),
	"array": simple("cuArrayCreate_v2", "cuArrayDestroy", func(n uint64) []any {
		return []any{words{8192, n / 8192 / 16, pair(floats, 4)}}
	}),
	"3D array": simple("cuArray3DCreate_v2", "cuArrayDestroy", func(n uint64) []any {
		return []any{words{1024, 512, n / (2 * MiB), pair(floats, 1)}}
	}),
	"mipmapped array": simple("cuMipmappedArrayCreate", "cuMipmappedArrayDestroy", func(n uint64) []any {
		return []any{words{1024, 512, n / (2 * MiB), pair(floats, 1)}, 1}
	}),
	"handle": simple("cuMemCreate", "cuMemRelease", func(n uint64) []any {
		return []any{n, properties(pinned, onDevice, 0), 0}
	}),
	"default pool":      fromPool("cuMemAllocAsync", false),
	"default pool ptsz": fromPool("cuMemAllocAsync_ptsz", false),
	"own pool":          fromPool("cuMemAllocFromPoolAsync", true),
	"own pool ptsz":     fromPool("cuMemAllocFromPoolAsync_ptsz", true),
	"graph":             launched("cuGraphLaunch"),
	"graph ptsz":        launched("cuGraphLaunch_ptsz"),
}

func TestEveryRouteIsChargedAndRefusedPastTheCap(t *testing.T) {
	const half = 512 * MiB
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		for name, take := range routes {
			t.Run(name, func(t *testing.T) {
				r := *r
				r.t = t
				byName := r.process()
				for _, c := range []*caller{byName, byName.lookUp(1), byName.lookUp(2)} {
					refusals := r.refusals()
					release, err := take(c, half)
					equal(t, "the first half's result", err, nil)
					r.holds(c, contextCost+half)
					equal(t, "free memory", c.free(), room-half)

					if _, err := take(c, half); !errors.Is(err, outOfMemory) {
						t.Fatalf("the second half gave %v, want out of memory", err)
					}
					equal(t, "the count of refusals", r.refusals(), refusals+1)
					r.holds(c, contextCost+half)

					release()
					r.holds(c, contextCost)
				}
				byName.said("512Mi", "cap is 1024Mi", "576Mi is in use", "test-share")
			})
		}
	})
}

func TestEveryLaunchRouteReachesTheDriver(t *testing.T) {
	eachBuild(t, oneCard, func(t *testing.T, r *rig) {
		c := r.process()
		kernel, parameters, stream := c.kernel(), c.parameters(1000), c.stream()
		c.call("cuStreamBeginCapture_v2", stream, captureGlobal)
		c.work(stream, 1000)
		graph := c.instantiate(c.call("cuStreamEndCapture", stream, out))
		config := words{pair(1, 1), pair(1, 1), pair(1, 1), 0, stream}
		launches := 0
		for name, args := range map[string][]any{
			"cuLaunchKernel":            {kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, 0},
			"cuLaunchKernelEx":          {config, kernel, parameters, 0},
			"cuLaunchCooperativeKernel": {kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters},
			"cuGraphLaunch":             {graph, stream},
		} {
			for _, name := range []string{name, name + "_ptsz"} {
				if _, file := c.symbol(name); strings.Contains(file, "/driver/") {
					t.Errorf("%s is not hooked", name)
				}
				c.call(name, args...)
				launches++
			}
		}
		c.call("cuCtxSynchronize")
		equal(t, "the kernels that ran", int(r.sim.Cards()[0].Work[c.pid].Kernels), launches)
	})
}
