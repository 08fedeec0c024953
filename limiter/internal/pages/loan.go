package pages

import (
	"time"

	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Lease gives what the tenant may hold without asking, or 0 if that is simply its cap.
func (p *Pages) Lease(gpu int) (lease share.Bytes) {
	p.onGPU(gpu, func(g *limitsGPU) { lease = share.Bytes(g.lease.Load()) })
	return lease
}

// SetLease changes what Lease gives.
func (p *Pages) SetLease(gpu int, lease share.Bytes) {
	p.onGPU(gpu, func(g *limitsGPU) { storeIfChanged(&g.lease, uint64(lease)) })
}

// RenewLease lets the tenant borrow for another second or two. With answered, it also tells
// the calls that wait to borrow that the lease is all that they will get.
func (p *Pages) RenewLease(gpu int, now time.Time, answered bool) {
	p.onGPU(gpu, func(g *limitsGPU) {
		storeIfChanged(&g.leaseUntil, uint64(now.Unix()+2))
		if answered {
			g.loanRounds.Add(1)
		}
	})
}

// Alive reports whether a process has the slot. A dead one's account stays until a sibling clears it.
func (p *Pages) Alive(slot int) bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	lock := unix.Flock_t{Type: unix.F_RDLCK, Start: int64(slotOffset(p.gpus, slot)), Len: 1}
	return p.usage != nil && (unix.FcntlFlock(p.usage.Fd(), unix.F_OFD_GETLK, &lock) != nil || lock.Type != unix.F_UNLCK)
}

// Charge gives what the library counts against the cap for one process.
func (p *Pages) Charge(gpu int, a Account) share.Bytes {
	unseen := a.Estimate
	if measured := p.Measured(gpu, a.Slot); measured.Stamp() == unseen.Stamp() {
		unseen = measured
	}
	return a.Tracked() + a.Managed + unseen.Bytes()
}
