// Package pages makes, writes and reads the two pages that a share's tenant
// maps. cuda-intercept/page.h defines them, and says what each field means.
package pages

import "gpu-shared.io/gpu-shared/limiter/share"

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

// Offsets and sizes in bytes, by the struct that they lie in.
const (
	headMagic   = 0
	headVersion = 8

	limitsGPUCount = 12
	limitsShareID  = 16
	limitsGPUs     = 128
	limitsMeasured = 4096

	gpuUUID        = 0
	gpuCap         = 16
	gpuStrays      = 24
	gpuReturning   = 32
	gpuContextCost = 40
	gpuSamples     = 48
	gpuLoanLimit   = 56
	gpuLoanLease   = 64
	gpuLoanUntil   = 72
	gpuLoanRounds  = 80
	gpuLoanTrims   = 84
	gpuSize        = 128

	usageSlotsUsed = 12
	usageRefusals  = 16
	usageSlots     = 128

	slotPID       = 0
	slotNamespace = 8
	slotAccounts  = 64

	accountReserved = 0
	accountReleased = 8
	accountManaged  = 16
	accountEstimate = 24
	accountBusy     = 32
	accountClaim    = 48
	accountWant     = 56
	accountTrimmed  = 64
	accountSize     = 128
)

func limitsSize(gpus int) int {
	return limitsMeasured + gpus*maxSlots*8
}

func slotSize(gpus int) int {
	return slotAccounts + gpus*accountSize
}

func usageSize(gpus int) int {
	return usageSlots + maxSlots*slotSize(gpus)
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
