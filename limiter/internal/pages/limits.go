package pages

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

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
	if info.Size() < int64(measuredOffset(gpus, 0)) {
		return nil, fmt.Errorf("%s is cut short", path)
	}
	page, err := unix.Mmap(int(f.Fd()), 0, measuredOffset(gpus, 0), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mapping %s: %w", path, err)
	}
	if head := at[limitsPage](page, 0); head.magic != limitsMagic || head.version != version {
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

// ifMapped calls use with the limits page, unless there is none. Close waits for it.
func (p *Pages) ifMapped(use func(*limitsPage)) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.limits != nil {
		use(at[limitsPage](p.limits, 0))
	}
}

// onGPU is ifMapped for one GPU's part of the page.
func (p *Pages) onGPU(gpu int, use func(*limitsGPU)) {
	p.ifMapped(func(page *limitsPage) { use(&page.gpus[gpu]) })
}

// SetCap changes the cap that the library holds, and the most that it may hold by borrowing, which may be 0.
func (p *Pages) SetCap(gpu int, size, limit share.Bytes) {
	p.onGPU(gpu, func(g *limitsGPU) {
		g.cap.Store(uint64(size))
		g.loanLimit.Store(uint64(limit))
	})
}

// SetContextCost changes what the library reserves for a new context.
func (p *Pages) SetContextCost(gpu int, cost share.Bytes) {
	p.onGPU(gpu, func(g *limitsGPU) { storeIfChanged(&g.contextCost, uint64(cost)) })
}

// Measured gives the figure last published for a slot.
func (p *Pages) Measured(gpu, slot int) (figure Stamped) {
	p.ifMapped(func(*limitsPage) { figure = Stamped(at[atomic.Uint64](p.limits, measuredOffset(gpu, slot)).Load()) })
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
	p.onGPU(gpu, func(g *limitsGPU) {
		for _, unseen := range sample.Unseen {
			storeIfChanged(at[atomic.Uint64](p.limits, measuredOffset(gpu, unseen.Slot)), uint64(unseen.Figure))
		}
		storeIfChanged(&g.returning, uint64(sample.Returning))
		storeIfChanged(&g.strays, uint64(sample.Strays))
		g.samples.Add(1)
	})
}

// Heartbeat tells the library that the last sample still holds.
func (p *Pages) Heartbeat(gpu int) {
	p.onGPU(gpu, func(g *limitsGPU) { g.samples.Add(1) })
}

// storeIfChanged spares the tenant's cache a line that it reads at each allocation.
func storeIfChanged(word *atomic.Uint64, value uint64) {
	if word.Load() != value {
		word.Store(value)
	}
}
