// Package tenant says which share a process belongs to.
package tenant

import (
	"cmp"
	"context"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Tenant is a share that is booked. It never changes; a change makes a new Tenant.
type Tenant struct {
	ledger.Record
	State client.State
	Pages *pages.Pages
	// WantsToWake is when it asked to be woken, until it has been.
	WantsToWake time.Time
	// Warned means that it has been told that its time limit is near.
	Warned bool
	// The rest is what is known of how it ends, for the history.
	Stopped    bool
	ExitStatus *int
	Ended      time.Time
}

// In gives a copy of the tenant in that state, for the caller to change.
// It sums up what was booked so far, so that a new cap or a park counts only from now.
func (t *Tenant) In(state client.State) *Tenant {
	next := *t
	next.Record, next.State = t.Clone(), state
	next.Booked = t.BookedUntil(cmp.Or(t.Ended, time.Now()))
	return &next
}

// Live reports whether the tenant runs, on its cards or away from them.
func (t *Tenant) Live() bool {
	return t.State == client.StateRunning || t.State == t.Checkpoint.State
}

// Leaving reports whether the tenant's processes have ended for good.
func (t *Tenant) Leaving() bool {
	return t.State == client.StateDraining || t.State == client.StateRestarting
}

// Bound reports whether the share's processes are known.
func (t *Tenant) Bound() bool {
	return t.Share.Owner.Kind.OnHost() || len(t.Bindings) > 0
}

// Gone reports whether the tenant has no process left. An exec that releases its
// own share names itself as but, and does not count.
func (t *Tenant) Gone(but proc.ID) bool {
	switch {
	case t.Share.Owner.Kind == share.KindProcess:
		return t.Caller.Gone()
	case t.Share.Owner.Kind != share.KindExec:
		return !slices.ContainsFunc(t.Bindings, func(b ledger.Binding) bool {
			return b.Mounts != 0 && !b.Init.Gone() || b.Mounts == 0 && !b.Cgroup.Empty()
		})
	case t.Caller == but:
		return true // it releases its share only once it has no descendant
	case !t.Caller.Gone():
		return false
	}
	_, found := t.findOrphan()
	return !found
}

// Await returns when Gone may have become true, or ctx ends. It does not poll.
func (t *Tenant) Await(ctx context.Context) {
	if t.Share.Owner.Kind == share.KindExec {
		for id, found := t.Caller, true; found && id.Wait(ctx) == nil; {
			id, found = t.findOrphan()
		}
	}
	if t.Share.Owner.Kind == share.KindProcess {
		_ = t.Caller.Wait(ctx) // the caller checks again
	}
	for _, b := range t.Bindings {
		_ = b.Init.Wait(ctx) // the caller checks again
	}
}

// BindingOf gives the container that a process is in, if it is one of the tenant's.
func (t *Tenant) BindingOf(pid int) (ledger.Binding, bool) {
	if t.rootless() {
		return t.Bindings[0], t.inRootless(pid)
	}
	if dir, err := proc.CgroupDir(pid); err == nil {
		for _, b := range t.Bindings {
			if b.Cgroup.Covers(dir) {
				return b, true
			}
		}
	}
	return ledger.Binding{}, false
}

func (t *Tenant) rootless() bool {
	return len(t.Bindings) > 0 && t.Bindings[0].Mounts != 0
}

// inRootless goes by the mount namespace, which `podman exec` enters too. Its inode may be another's once the container has ended.
func (t *Tenant) inRootless(pid int) bool {
	b := t.Bindings[0]
	if proc.MountNamespace(pid) == b.Mounts {
		return !b.Init.Gone()
	}
	_, found := proc.Ancestor(pid, func(id proc.ID) bool { return id == b.Init })
	return found
}

// Set is the node's tenants at one moment. It never changes, so the watchdog
// reads it with no lock, and nothing that books a share can hold the watchdog up.
type Set struct {
	byID      map[share.ID]*Tenant
	byCard    map[string][]*Tenant
	byCgroup  map[string][]*Tenant
	byExec    map[proc.ID]*Tenant
	byProcess map[int][]*Tenant
	rootless  []*Tenant
	all       []*Tenant
}

// NewSet indexes tenants.
func NewSet(tenants ...*Tenant) *Set {
	s := &Set{
		byID:      map[share.ID]*Tenant{},
		byCard:    map[string][]*Tenant{},
		byCgroup:  map[string][]*Tenant{},
		byExec:    map[proc.ID]*Tenant{},
		byProcess: map[int][]*Tenant{},
	}
	for _, t := range tenants {
		s.byID[t.Share.ID] = t
	}
	s.all = slices.SortedFunc(maps.Values(s.byID), func(a, b *Tenant) int {
		return cmp.Or(a.Share.Created.Compare(b.Share.Created), cmp.Compare(a.Share.ID, b.Share.ID))
	})
	for _, t := range s.all {
		for _, gpu := range t.Share.GPUs {
			s.byCard[gpu.UUID] = append(s.byCard[gpu.UUID], t)
		}
		for _, b := range t.Bindings {
			s.byCgroup[b.Cgroup.Dir] = append(s.byCgroup[b.Cgroup.Dir], t)
		}
		switch {
		case t.Share.Owner.Kind == share.KindExec:
			s.byExec[t.Caller] = t
		case t.Share.Owner.Kind == share.KindProcess:
			s.byProcess[t.Caller.PID] = append(s.byProcess[t.Caller.PID], t)
		case t.rootless():
			s.rootless = append(s.rootless, t)
		}
	}
	return s
}

// With gives a set in which t replaces any tenant with its id.
func (s *Set) With(t *Tenant) *Set {
	return NewSet(append(slices.Clone(s.all), t)...)
}

// Without gives a set that lacks a tenant.
func (s *Set) Without(id share.ID) *Set {
	return NewSet(slices.DeleteFunc(slices.Clone(s.all), func(t *Tenant) bool { return t.Share.ID == id })...)
}

// All gives the tenants, oldest first. The caller must not change the slice.
func (s *Set) All() []*Tenant {
	return s.all
}

// On gives the tenants of a card, oldest first. The caller must not change the slice.
func (s *Set) On(uuid string) []*Tenant {
	return s.byCard[uuid]
}

// Get gives a tenant, or nil.
func (s *Set) Get(id share.ID) *Tenant {
	return s.byID[id]
}

// OwnedBy gives the newest tenant that a user has asked for under an owner's kind and id, or nil.
func (s *Set) OwnedBy(uid int, owner share.Owner) *Tenant {
	for _, t := range slices.Backward(s.all) {
		if t.UID == uid && t.Share.Owner.Kind == owner.Kind && t.Share.Owner.ID == owner.ID {
			return t
		}
	}
	return nil
}

// Of gives the share of whichever process has the pid now, or "" if it has none.
func (s *Set) Of(pid int) share.ID {
	for _, t := range s.byProcess[pid] {
		if stat, err := proc.ReadStat(pid); err == nil && stat.ID == t.Caller {
			return t.Share.ID
		}
	}
	for _, t := range s.rootless {
		if t.inRootless(pid) {
			return t.Share.ID
		}
	}
	if len(s.byCgroup) > 0 {
		for dir, err := proc.CgroupDir(pid); err == nil && dir != "/"; dir = filepath.Dir(dir) {
			for _, t := range s.byCgroup[dir] {
				if slices.ContainsFunc(t.Bindings, func(b ledger.Binding) bool { return b.Cgroup.Covers(dir) }) {
					return t.Share.ID
				}
			}
		}
	}
	if t := s.underExec(pid); t != nil {
		return t.Share.ID
	}
	return ""
}
