package pages

import (
	"slices"
	"unsafe"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// maxClaim bounds each figure that a tenant writes, so that no sum of them overflows.
const maxClaim = 1 << 50

// Account is what one process says of its memory on one card. A tenant can
// write anything here, so it may decide nothing outside its own share.
type Account struct {
	Slot      int
	PID       uint32
	Namespace uint64
	Reserved  uint64
	Released  uint64
	Managed   share.Bytes
	Estimate  Stamped
	Busy      bool
	HasVulkan bool
	// Claim and Want are what its calls wait for, within the cap and beyond it.
	Claim, Want share.Bytes
	// Trimmed is for Pages.Trimming.
	Trimmed uint64
}

// Tracked is the memory that the library saw the process take, and NVML sees too.
func (a Account) Tracked() share.Bytes {
	return claim(a.Reserved - a.Released)
}

func claim(n uint64) share.Bytes {
	return share.Bytes(min(n, maxClaim))
}

// Unseen gives the memory of a process that no hook saw. nvml is NVML's figure,
// read between before and after, and old is the unseen memory known so far.
//
// If the account moved, NVML may have caught it at any point. Then only a lower
// bound is known, which may raise the old figure but never lower it.
func Unseen(before, after Account, nvml, old share.Bytes) share.Bytes {
	if Still(before, after) {
		return max(nvml-before.Tracked(), 0)
	}
	return max(old, nvml-before.Tracked()-claim(after.Reserved-before.Reserved))
}

// Still reports whether a process took and freed nothing between two readings.
func Still(before, after Account) bool {
	return !before.Busy && !after.Busy && before.Reserved == after.Reserved && before.Released == after.Released
}

// Reader reads usage pages through one buffer.
type Reader struct {
	buffer []byte
}

// Accounts appends the accounts of the slots in use to dst, in slot order. A
// page that is cut short gives the slots that are whole.
func (r *Reader) Accounts(dst []Account, p *Pages, gpu int) []Account {
	r.each(p, func(slot int, s *usageSlot, accounts []usageAccount) {
		if a := &accounts[gpu]; s.pid != 0 {
			dst = append(dst, Account{
				Slot: slot, PID: s.pid, Namespace: s.namespace, HasVulkan: s.hasVulkan != 0, Reserved: a.reserved, Released: a.released, Managed: claim(a.managed),
				Estimate: Stamped(a.estimate), Busy: a.busy != 0, Claim: claim(a.claim), Want: claim(a.want), Trimmed: a.trimmed,
			})
		}
	})
	return dst
}

// each visits the slots that have ever been used, with their accounts. It gives how many bytes it read.
func (r *Reader) each(p *Pages, visit func(slot int, s *usageSlot, accounts []usageAccount)) int {
	// Most shares have few processes, and then one read brings all their slots.
	const guess = 8
	page := r.read(p, slotOffset(p.gpus, guess))
	used := int(min(headOf(page).slotsUsed, maxSlots))
	if used > guess {
		page = r.read(p, slotOffset(p.gpus, used))
	}
	for slot := 0; slot < used && slotOffset(p.gpus, slot+1) <= len(page); slot++ {
		offset := slotOffset(p.gpus, slot)
		visit(slot, at[usageSlot](page, offset), unsafe.Slice(at[usageAccount](page, offset+sizeOf[usageSlot]()), p.gpus))
	}
	return min(len(page), slotOffset(p.gpus, used))
}

// read gives the start of the usage page, or as much of that as there is.
func (r *Reader) read(p *Pages, size int) []byte {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.usage == nil {
		return nil
	}
	r.buffer = slices.Grow(r.buffer[:0], size)[:size]
	n, _ := p.usage.ReadAt(r.buffer, 0) // a short page is the tenant's own loss
	return r.buffer[:n]
}

// headOf gives zeros for a page that is cut short.
func headOf(page []byte) *usagePage {
	if len(page) < sizeOf[usagePage]() {
		return new(usagePage)
	}
	return at[usagePage](page, 0)
}

// Refusals gives how many allocations the library says it has refused.
func (p *Pages) Refusals() uint64 {
	return headOf(new(Reader).read(p, sizeOf[usagePage]())).refusals
}

// MostProcesses gives the most processes that have had a slot at one time.
func (p *Pages) MostProcesses() int {
	return int(min(headOf(new(Reader).read(p, sizeOf[usagePage]())).slotsUsed, maxSlots))
}
