// Package pages makes, writes and reads the two pages that a share's tenant
// maps. cuda-intercept/page.h defines them, and says what each field means.
package pages

import (
	"sync/atomic"
	"unsafe"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// The files in a share's folder.
const (
	LimitsFile = "limits"
	UsageFile  = "usage"
)

const (
	limitsMagic = 0x53544d494c534755
	usageMagic  = 0x4547415355534755
	version     = 1
	maxSlots    = 2048

	stampShift = 40
	unseenUnit = share.KiB
)

// limitsPage is followed by maxSlots stamped figures for each GPU.
type limitsPage struct {
	magic             uint64
	version, gpuCount uint32
	shareID           [16]byte
	throttled, order  atomic.Uint32
	auto, bookings    atomic.Uint32
	numbers           [share.MaxGPUs]uint8
	_                 [8]uint64
	gpus              [share.MaxGPUs]limitsGPU
	_                 [240]uint64
}

type limitsGPU struct {
	uuid                                         [16]byte
	cap, strays, returning, contextCost, samples atomic.Uint64
	loanLimit, lease, leaseUntil                 atomic.Uint64
	loanRounds, trims                            atomic.Uint32
	bookable, refusedAt                          atomic.Uint64
	queueTime, passes                            atomic.Uint32
	notify, shortQueue, gateClosed, gateBeat     atomic.Uint32
}

// usagePage is followed by maxSlots of usageSlot, and each of those by a usageAccount for each GPU.
type usagePage struct {
	magic              uint64
	version, slotsUsed uint32
	refusals           uint64
	_                  [13]uint64
}

type usageSlot struct {
	pid, hasVulkan                                     uint32
	namespace                                          uint64
	state, obstacle, refused, error, activity, waiting uint32
	_                                                  [3]uint64
}

type usageAccount struct {
	reserved, released, managed, estimate, busy, _ uint64
	claim, want, trimmed                           uint64
	_                                              [3]uint64
	lightBusy, waits, progressBusy                 uint64
	progressState, progressStarts                  uint16
	progressBeat                                   uint32
}

func sizeOf[T any]() int {
	return int(unsafe.Sizeof(*new(T)))
}

// at gives the T at an offset in a page, and panics if the page is too short.
func at[T any](page []byte, offset int) *T {
	return (*T)(unsafe.Pointer(&page[offset : offset+sizeOf[T]()][0]))
}

func measuredOffset(gpu, slot int) int {
	return sizeOf[limitsPage]() + (gpu*maxSlots+slot)*sizeOf[Stamped]()
}

func slotOffset(gpus, slot int) int {
	return sizeOf[usagePage]() + slot*(sizeOf[usageSlot]()+gpus*sizeOf[usageAccount]())
}

// Stamped is a process's unseen memory, with the stamp that it holds under.
type Stamped uint64

// NewStamped packs a figure, rounded up to the page's unit.
func NewStamped(stamp uint32, unseen share.Bytes) Stamped {
	units := min(uint64((max(unseen, 0)+unseenUnit-1)/unseenUnit), 1<<stampShift-1)
	return Stamped(uint64(stamp)<<stampShift | units)
}

// Stamp is odd while the process makes or ends a context.
func (s Stamped) Stamp() uint32 {
	return uint32(s >> stampShift)
}

// Bytes gives the figure.
func (s Stamped) Bytes() share.Bytes {
	return share.Bytes(s&(1<<stampShift-1)) * unseenUnit
}
