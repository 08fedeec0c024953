package intercept

import (
	"fmt"
	"strings"
)

// CUDA's constants, and its structs as words.
const (
	pinned, managed                       = 1, 2
	onDevice, onHost, onHostNUMA          = 1, 2, 3
	posixFD                               = 1
	nonBlocking                           = 1
	attachGlobal                          = 1
	floats                                = 0x20
	releaseThreshold, poolReserved        = 4, 5
	captureGlobal                         = 0
	uploadFlag                            = 2
	all                            uint64 = 1<<64 - 1
)

func pair(low, high int) uint64 { return uint64(low) | uint64(high)<<32 }

// properties serves as CUmemAllocationProp and as CUmemPoolProps.
func properties(kind, location, id int) words {
	return words{pair(kind, 0), pair(location, id)}
}

// lookUp makes a caller find each function as a runtime would, with a stream flag.
func (c *caller) lookUp(flags int) *caller {
	other := *c
	other.resolve = func(name string) string {
		version := 12000
		if strings.Contains(name, "Instantiate") && !strings.Contains(name, "With") {
			version = 11000
		}
		return fmt.Sprint(c.call("cuGetProcAddress_v2", variant.ReplaceAllString(name, ""), out, version, flags, out))
	}
	return &other
}

func (c *caller) stream() uint64 {
	c.t.Helper()
	return c.call("cuStreamCreate", out, nonBlocking)
}

// pool makes a pool on device 0 that keeps all that is freed.
func (c *caller) pool() uint64 {
	c.t.Helper()
	pool := c.call("cuMemPoolCreate", out, properties(pinned, onDevice, 0))
	c.call("cuMemPoolSetAttribute", pool, releaseThreshold, words{all})
	return pool
}

// work queues a kernel that runs for that many nanoseconds.
func (c *caller) work(stream, nanoseconds uint64) {
	c.t.Helper()
	c.call("cuLaunchKernel", c.kernel(), 1, 1, 1, 1, 1, 1, 0, stream, c.parameters(nanoseconds), 0)
}

func (c *caller) kernel() uint64 {
	c.t.Helper()
	return c.call("cuModuleGetFunction", out, c.call("cuModuleLoadData", out, "any"), "any")
}

// parameters returns a kernel's parameter list, which points at its duration.
func (c *caller) parameters(nanoseconds uint64) words {
	c.t.Helper()
	return words{c.keep(nanoseconds)}
}

// keep stores a word in the process, and returns its address.
func (c *caller) keep(value uint64) (address uint64) {
	c.t.Helper()
	if _, err := fmt.Sscan(c.Must("keep %d", value)[0], &address); err != nil {
		c.t.Fatal(err)
	}
	return address
}

// captureAllocation makes a graph that allocates and frees that much, by capture.
func (c *caller) captureAllocation(bytes uint64) uint64 {
	c.t.Helper()
	stream := c.stream()
	c.call("cuStreamBeginCapture_v2", stream, captureGlobal)
	c.call("cuMemFreeAsync", c.call("cuMemAllocAsync", out, bytes, stream), stream)
	return c.call("cuStreamEndCapture", stream, out)
}

func (c *caller) instantiate(graph uint64) uint64 {
	c.t.Helper()
	return c.call("cuGraphInstantiateWithFlags", out, graph, 0)
}

// mapNew maps a handle at a new address.
func (c *caller) mapNew(handle, bytes uint64) uint64 {
	c.t.Helper()
	address := c.call("cuMemAddressReserve", out, bytes, 0, 0, 0)
	c.call("cuMemMap", address, bytes, 0, handle, 0)
	return address
}
