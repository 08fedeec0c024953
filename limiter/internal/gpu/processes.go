package gpu

// go-nvml asks for a list with room for one process, and doubles that until it
// fits. The driver gathers the whole list each time, under a lock that tenants
// need too. So we call NVML ourselves, with the room that served last time.

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

static void *find(const char *name) { return dlsym(RTLD_DEFAULT, name); }
static int list(void *function, void *device, unsigned *count, void *records) {
	return ((int (*)(void *, unsigned *, void *))function)(device, count, records);
}
*/
import "C"

import (
	"fmt"
	"math"
	"reflect"
	"unsafe"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// BlindError says why it cannot be known which process holds what on a card.
type BlindError string

func (e BlindError) Error() string { return string(e) }

// Listing is NVML's lists of processes, one after the other. The driver goes on
// listing a process for a while after its end.
type Listing []Holding

// Holding is one entry of a Listing.
type Holding struct {
	PID    int
	Memory share.Bytes
	// Compute is false in the lists of graphics and MPS processes.
	Compute bool
}

// ByPID gives the memory of each process.
func (l Listing) ByPID() map[int]share.Bytes {
	memory := make(map[int]share.Bytes, len(l))
	for _, h := range l {
		// A process that both computes and draws is in two lists, with its whole figure in each.
		memory[h.PID] = max(memory[h.PID], h.Memory)
	}
	return memory
}

// NotOnlyCompute gives the processes that are in the list for graphics or for MPS.
func (l Listing) NotOnlyCompute() map[int]bool {
	pids := map[int]bool{}
	for _, h := range l {
		if !h.Compute {
			pids[h.PID] = true
		}
	}
	return pids
}

// Lister lists a card's processes, for one goroutine. NVML has three lists, and
// reading one takes milliseconds, so it remembers which of them are in use.
type Lister struct {
	blind   error
	device  unsafe.Pointer
	lists   []processList // of compute processes first
	records []nvml.ProcessInfo
}

type processList struct {
	function unsafe.Pointer
	// inUse is true of the compute list, and of one that had a process when last read.
	inUse bool
	read  bool // by the last call of InUse
}

// NewLister calls nothing that can block.
func (c *Card) NewLister() *Lister {
	return c.driver.newLister(c.device)
}

func (d *Driver) newLister(device nvml.Device) *Lister {
	l := &Lister{
		blind:   blindness(d.Version, d.inHostNamespace),
		device:  reflect.ValueOf(device).FieldByName("Handle").UnsafePointer(),
		records: make([]nvml.ProcessInfo, 64),
	}
	for i, kind := range []string{"Compute", "Graphics", "MPSCompute"} {
		name := "nvmlDeviceGet" + kind + "RunningProcesses"
		function := find(name + "_v3")
		if function == nil {
			function = find(name + "_v2") // which writes the same records
		}
		if function != nil {
			l.lists = append(l.lists, processList{function: function, inUse: i == 0})
		} else if i == 0 {
			l.blind = BlindError(fmt.Sprintf("driver %s has no %s_v2", d.Version, name))
		}
	}
	return l
}

func find(name string) unsafe.Pointer {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return C.find(text)
}

// InUse appends the compute processes to dst, and those of each other list that had any last time.
func (l *Lister) InUse(dst Listing) (Listing, error) {
	for i := range l.lists {
		l.lists[i].read = l.lists[i].inUse
	}
	return l.appendLists(dst, true)
}

// Rest appends the processes of the lists that the last call of InUse left out.
func (l *Lister) Rest(dst Listing) (Listing, error) {
	return l.appendLists(dst, false)
}

func (l *Lister) appendLists(dst Listing, read bool) (Listing, error) {
	if l.blind != nil {
		return nil, l.blind
	}
	for i := range l.lists {
		list := &l.lists[i]
		if list.read != read {
			continue
		}
		records, ret := l.call(list.function)
		switch refused := ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.ERROR_NO_PERMISSION; {
		case refused && i == 0:
			return nil, BlindError(fmt.Sprintf("NVML does not list its processes (%v)", ret))
		case !refused && ret != nvml.SUCCESS:
			return nil, fmt.Errorf("listing its processes: %w", ret)
		}
		list.inUse = i == 0 || len(records) > 0
		for _, r := range records {
			if r.UsedGpuMemory == math.MaxUint64 {
				return nil, BlindError("NVML lists its processes without their memory, as it does under WSL2")
			}
			dst = append(dst, Holding{int(r.Pid), share.Bytes(r.UsedGpuMemory), i == 0})
		}
	}
	return dst, nil
}

func (l *Lister) call(function unsafe.Pointer) ([]nvml.ProcessInfo, nvml.Return) {
	for {
		count := C.uint(len(l.records))
		switch ret := nvml.Return(C.list(function, l.device, &count, unsafe.Pointer(&l.records[0]))); ret {
		case nvml.SUCCESS:
			return l.records[:min(int(count), len(l.records))], nvml.SUCCESS
		case nvml.ERROR_INSUFFICIENT_SIZE:
			l.records = make([]nvml.ProcessInfo, 2*max(int(count), len(l.records)))
		default:
			return nil, ret
		}
	}
}
