package tenant

import (
	"context"

	"gpu-shared.io/gpu-shared/limiter/internal/proc"
)

// underExec gives the exec's share that a process is in, or nil.
func (s *Set) underExec(pid int) *Tenant {
	if len(s.byExec) == 0 {
		return nil
	}
	exec, _ := proc.Ancestor(pid, func(id proc.ID) bool { return s.byExec[id] != nil })
	return s.byExec[exec]
}

// execGone reports whether every process of an exec's share has ended, but for the one named.
func (t *Tenant) execGone(but proc.ID) bool {
	return t.Caller == but || t.Caller.Gone()
}

// awaitExec returns when execGone may have become true, or ctx ends.
func (t *Tenant) awaitExec(ctx context.Context) {
	_ = t.Caller.Wait(ctx) // the caller checks again
}
