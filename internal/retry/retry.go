// Package retry repeats a call while what it waits for may still happen.
package retry

import (
	"context"
	"time"
)

// Until calls try, with a pause between calls, until it is done or ctx ends. It
// calls it at least once, and reports whether it was done.
func Until(ctx context.Context, pause time.Duration, try func() (done bool)) bool {
	for !try() {
		if !Sleep(ctx, pause) {
			return false
		}
	}
	return true
}

// For is Until with a time limit, which does not interrupt a call that is under way.
func For(ctx context.Context, limit, pause time.Duration, try func() (done bool)) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return Until(ctx, pause, try)
}

// Wake has the loop that receives from c go round again, unless it is about to already. c needs room for one token.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Sleep returns after d, or when ctx ends. It reports whether the time has passed.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
