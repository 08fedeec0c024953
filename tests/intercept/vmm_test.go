package intercept

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/tests/lab"
)

func (c *caller) create(bytes uint64) uint64 {
	c.t.Helper()
	return c.call("cuMemCreate", out, bytes, properties(pinned, onDevice, 0), 0)
}

func TestCreatedMemoryIsChargedUntilItsLastReferenceAndMappingGo(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		const bytes = 64 * MiB
		c := r.process()
		handle := c.create(bytes)
		first, second := c.mapNew(handle, bytes), c.mapNew(handle, bytes)
		c.call("cuMemRelease", handle)
		c.call("cuMemUnmap", first, bytes)
		c.fails(invalidValue, "cuMemUnmap", second, bytes/2)
		handle = c.call("cuMemRetainAllocationHandle", out, second+MiB)
		c.call("cuMemUnmap", second, bytes)
		r.holds(c, contextCost+bytes)
		c.call("cuMemRelease", handle)
		r.holds(c, contextCost)
	})
}

// This is how PyTorch's expandable segments shrink.
func TestOneUnmapReleasesEveryMappingInItsRange(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		const page = 20 * MiB
		c := r.process()
		segment := c.call("cuMemAddressReserve", out, 64*GiB, 0, 0, 0)
		for i := range uint64(10) {
			handle := c.create(page)
			c.call("cuMemMap", segment+i*page, page, 0, handle, 0)
			c.call("cuMemRelease", handle)
		}
		c.call("cuMemUnmap", segment+3*page, 6*page)
		r.holds(c, contextCost+4*page)
	})
}

func TestCreateNeedsNoContextAndChargesTheNamedDeviceOrNone(t *testing.T) {
	eachBuild(t, twoCards, func(t *testing.T, r *rig) {
		c := r.start()
		c.call("cuInit", 0)
		c.on(1).call("cuMemCreate", out, 64*MiB, properties(pinned, onDevice, 1), 0)
		c.context(0)
		c.call("cuMemCreate", out, 32*MiB, properties(pinned, onDevice, 1), 0)
		c.on(1).call("cuMemCreate", out, 2*shareCap, properties(pinned, onHostNUMA, 0), 0)
		c.call("cuMemCreate", out, 2*shareCap, properties(pinned, onHost, 0), 0)
		r.holds(c, 96*MiB)
		equal(t, "the other GPU's charge", r.charge(1, c.pid), contextCost)
	})
}

// passDescriptor starts a caller that has one of another's descriptors as its number 3.
func (r *rig) passDescriptor(from *caller, fd int) *caller {
	r.t.Helper()
	pidfd, err := unix.PidfdOpen(from.pid, 0)
	lab.Check(r.t, err)
	defer unix.Close(pidfd)
	ours, err := unix.PidfdGetfd(pidfd, fd, 0)
	lab.Check(r.t, err)
	file := os.NewFile(uintptr(ours), "handle")
	defer file.Close()
	cmd := r.program("caller")
	cmd.ExtraFiles = []*os.File{file}
	return startCaller(r.t, cmd)
}

func TestRanksThatSwapHandlesAreChargedOnce(t *testing.T) {
	eachBuild(t, oneCard, func(_ *testing.T, r *rig) {
		const bytes = 256 * MiB
		first := r.process()
		handle := first.call("cuMemCreate", out, bytes, words{pair(pinned, posixFD), pair(onDevice, 0)}, 0)
		second := r.passDescriptor(first, int(first.call("cuMemExportToShareableHandle", out, handle, posixFD, 0)))
		second.context(0)
		imported := second.call("cuMemImportFromShareableHandle", out, 3, posixFD)
		address := second.mapNew(imported, bytes)

		ipc := second.all("cuIpcGetMemHandle", make(words, 8), second.alloc(bytes))
		opened := first.call("ipc-open", out, ipc)
		r.holds(first, contextCost+bytes)
		r.holds(second, contextCost+bytes)

		first.call("cuIpcCloseMemHandle", opened)
		second.call("cuMemUnmap", address, bytes)
		second.call("cuMemRelease", imported)
		r.holds(first, contextCost+bytes)
		r.holds(second, contextCost+bytes)
	})
}
