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
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pause):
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
