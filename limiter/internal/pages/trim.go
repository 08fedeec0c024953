package pages

import (
	"context"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/internal/retry"
)

// TrimTimeout is how long a process may take to give back what it caches. It may have to wait for
// its interpreter, for the end of a graph capture, or for its queued work.
const TrimTimeout = 2 * time.Second

// trimmed is page.h's TRIMMED.
const trimmed = 1 << 32

// AskToTrim has the tenant's processes shrink their pools and empty their frameworks' caches.
// A process that cannot just then forgets it, so ask until it has. It gives a serial number for Trimming.
func (p *Pages) AskToTrim(gpu int) (serial uint32) {
	p.onGPU(gpu, func(g *limitsGPU) {
		serial = g.trims.Add(1)
		wakeAll(&g.trims)
	})
	return serial
}

// Trimming reports whether a live process obeys AskToTrim, and has yet to obey the one with that serial number.
func (p *Pages) Trimming(a Account, serial uint32) bool {
	return a.Trimmed&trimmed != 0 && int32(uint32(a.Trimmed)-serial) < 0 && p.Alive(a.Slot)
}

// Trim is AskToTrim on every card. It returns once all have obeyed, or after TrimTimeout.
func (p *Pages) Trim(ctx context.Context) {
	serials := make([]uint32, p.gpus)
	for gpu := range serials {
		serials[gpu] = p.AskToTrim(gpu)
	}
	var reader Reader
	retry.For(ctx, TrimTimeout, 5*time.Millisecond, func() bool {
		done := true
		for gpu, serial := range serials {
			if slices.ContainsFunc(reader.Accounts(nil, p, gpu), func(a Account) bool { return p.Trimming(a, serial) }) {
				p.AskToTrim(gpu)
				done = false
			}
		}
		return done
	})
}
