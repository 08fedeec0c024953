package pages

import (
	"encoding/binary"
	"slices"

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
	slots, size := r.slots(p), slotSize(p.gpus)
	for slot := range len(slots) / size {
		data := slots[slot*size:]
		pid := binary.NativeEndian.Uint32(data[slotPID:])
		if pid == 0 {
			continue
		}
		word := func(field int) uint64 {
			return binary.NativeEndian.Uint64(data[slotAccounts+gpu*accountSize+field:])
		}
		dst = append(dst, Account{
			Slot:      slot,
			PID:       pid,
			Namespace: binary.NativeEndian.Uint64(data[slotNamespace:]),
			Reserved:  word(accountReserved),
			Released:  word(accountReleased),
			Managed:   claim(word(accountManaged)),
			Estimate:  Stamped(word(accountEstimate)),
			Busy:      word(accountBusy) != 0,
			Claim:     claim(word(accountClaim)),
			Want:      claim(word(accountWant)),
			Trimmed:   word(accountTrimmed),
		})
	}
	return dst
}

// slots gives the bytes of the slots that have ever been used.
func (r *Reader) slots(p *Pages) []byte {
	// Most shares have few processes, and then one read brings all their slots.
	const guess = 8
	size := slotSize(p.gpus)
	page := r.read(p, usageSlots+guess*size)
	if len(page) < usageSlots {
		return nil
	}
	used := int(min(binary.NativeEndian.Uint32(page[usageSlotsUsed:]), maxSlots))
	if used > guess {
		page = r.read(p, usageSlots+used*size)
	}
	return page[min(usageSlots, len(page)):min(usageSlots+used*size, len(page))]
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

// Refusals gives how many allocations the library says it has refused.
func (p *Pages) Refusals() uint64 {
	p.mu.RLock()
	defer p.mu.RUnlock()
	var word [8]byte
	if p.usage != nil {
		_, _ = p.usage.ReadAt(word[:], usageRefusals)
	}
	return binary.NativeEndian.Uint64(word[:])
}

// MostProcesses gives the most processes that have had a slot at one time.
func (p *Pages) MostProcesses() int {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.usage == nil {
		return 0
	}
	return len(new(Reader).slots(p)) / slotSize(p.gpus)
}
