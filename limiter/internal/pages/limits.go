package pages

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Pages is the limiter's hold on a share's pages. A gpu argument is an index
// into the share's GPUs. Every method is harmless after Close, and on the zero
// value, which stands for a share that has none or has lost them.
type Pages struct {
	gpus int

	mu     sync.RWMutex
	limits []byte   // mapped; guarded by mu
	usage  *os.File // never mapped, as the tenant can truncate it; guarded by mu
}

// Open takes hold of pages that Create made.
func Open(dir string, gpus int) (*Pages, error) {
	limits, err := mapLimits(filepath.Join(dir, LimitsFile), gpus)
	if err != nil {
		return nil, err
	}
	// O_NONBLOCK, or a tenant's lease on its page would stall us. With no usage
	// page, all of the tenant's memory counts as strays, which harms it alone.
	usage, _ := os.OpenFile(filepath.Join(dir, UsageFile), os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	return &Pages{gpus: gpus, limits: limits, usage: usage}, nil
}

func mapLimits(path string, gpus int) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() < int64(limitsSize(gpus)) {
		return nil, fmt.Errorf("%s is cut short", path)
	}
	page, err := unix.Mmap(int(f.Fd()), 0, limitsSize(gpus), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mapping %s: %w", path, err)
	}
	if binary.NativeEndian.Uint64(page[headMagic:]) != limitsMagic || binary.NativeEndian.Uint32(page[headVersion:]) != version {
		_ = unix.Munmap(page)
		return nil, fmt.Errorf("%s is not a limits page of version %d", path, version)
	}
	return page, nil
}

// Close lets go of the pages, and leaves their files.
func (p *Pages) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.limits != nil {
		_ = unix.Munmap(p.limits)
	}
	if p.usage != nil {
		_ = p.usage.Close()
	}
	p.limits, p.usage = nil, nil
}

// Lost reports whether the tenant can no longer hear from us.
func (p *Pages) Lost() bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.limits == nil
}

// ifMapped calls use, which may touch the limits page, unless there is none. Close waits for it.
func (p *Pages) ifMapped(use func()) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.limits != nil {
		use()
	}
}

// SetCap changes the cap that the library holds, and the most that it may hold by borrowing, which may be 0.
func (p *Pages) SetCap(gpu int, size, limit share.Bytes) {
	p.ifMapped(func() {
		p.gpuWord(gpu, gpuCap).Store(uint64(size))
		p.gpuWord(gpu, gpuLoanLimit).Store(uint64(limit))
	})
}

// SetContextCost changes what the library reserves for a new context.
func (p *Pages) SetContextCost(gpu int, cost share.Bytes) {
	p.ifMapped(func() { storeIfChanged(p.gpuWord(gpu, gpuContextCost), uint64(cost)) })
}

// Measured gives the figure last published for a slot.
func (p *Pages) Measured(gpu, slot int) (figure Stamped) {
	p.ifMapped(func() { figure = Stamped(p.measuredWord(gpu, slot).Load()) })
	return figure
}

// Sample is one measurement of a tenant on one card.
type Sample struct {
	Unseen    []SlotFigure
	Strays    share.Bytes
	Returning share.Bytes
}

// SlotFigure is the unseen memory of the process in a slot.
type SlotFigure struct {
	Slot   int
	Figure Stamped
}

// Publish tells the library what NVML saw.
func (p *Pages) Publish(gpu int, sample Sample) {
	p.ifMapped(func() {
		for _, unseen := range sample.Unseen {
			storeIfChanged(p.measuredWord(gpu, unseen.Slot), uint64(unseen.Figure))
		}
		storeIfChanged(p.gpuWord(gpu, gpuReturning), uint64(sample.Returning))
		storeIfChanged(p.gpuWord(gpu, gpuStrays), uint64(sample.Strays))
		p.gpuWord(gpu, gpuSamples).Add(1)
	})
}

// Heartbeat tells the library that the last sample still holds.
func (p *Pages) Heartbeat(gpu int) {
	p.ifMapped(func() { p.gpuWord(gpu, gpuSamples).Add(1) })
}

// storeIfChanged spares the tenant's cache a line that it reads at each allocation.
func storeIfChanged(word *atomic.Uint64, value uint64) {
	if word.Load() != value {
		word.Store(value)
	}
}

func (p *Pages) gpuWord(gpu, field int) *atomic.Uint64 {
	return p.word(limitsGPUs + gpu*gpuSize + field)
}

func (p *Pages) measuredWord(gpu, slot int) *atomic.Uint64 {
	return p.word(limitsMeasured + (gpu*maxSlots+slot)*8)
}

// word is for use in ifMapped, with an offset that is a multiple of 8.
func (p *Pages) word(offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&p.limits[offset]))
}
