// Package store holds the node's shares and their states, with the ledger behind them.
//
// Store.mu is the only lock on bookings. It is held over memory alone: never over
// NVML, NSS or the disk. A slow step runs in an Edit, which keeps others from
// changing that one share, and from nothing else.
//
// Two rules keep a card from being booked twice, whenever the daemon dies. Room is
// taken in memory before the ledger says so, and it is given up in memory only
// after the ledger says so.
package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// ErrEnded means that the store has no such share.
var ErrEnded = errors.New("the share has ended")

// Ledger is where records outlive the daemon. Its calls may be slow.
type Ledger interface {
	Put(ledger.Record) error
	Remove(share.ID) error
}

// Store is the shares of one node.
type Store struct {
	ledger  Ledger
	changed func()

	mu      sync.Mutex
	tenants atomic.Pointer[tenant.Set] // stored under mu
	entries map[share.ID]*entry        // guarded by mu
}

type entry struct {
	turn chan struct{} // holds a token while an Edit is open
	// current ends when the share next changes. Both are guarded by Store.mu.
	current context.Context
	replace context.CancelFunc
}

func newEntry() *entry {
	current, replace := context.WithCancel(context.Background())
	return &entry{make(chan struct{}, 1), current, replace}
}

// New gives a store that is empty until Load.
func New(l Ledger) *Store {
	s := &Store{ledger: l, changed: func() {}, entries: map[share.ID]*entry{}}
	s.tenants.Store(tenant.NewSet())
	return s
}

// Load takes up the tenants that are in the ledger already. It comes before any change.
// The store calls changed after each of those, with no lock held.
func (s *Store) Load(changed func(), tenants ...*tenant.Tenant) {
	s.changed = changed
	for _, t := range tenants {
		s.entries[t.Share.ID] = newEntry()
	}
	s.tenants.Store(tenant.NewSet(tenants...))
}

// Tenants gives the shares at this moment. It takes no lock.
func (s *Store) Tenants() *tenant.Set {
	return s.tenants.Load()
}

// Locked calls decide while no share can change. Like every function that the store
// calls under its lock, decide must not block.
func (s *Store) Locked(decide func(*tenant.Set)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	decide(s.Tenants())
}

// Watch gives a share, or nil, and a context that ends when it changes or ctx ends.
func (s *Store) Watch(ctx context.Context, id share.ID) (*tenant.Tenant, context.Context, context.CancelFunc) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	e := s.entries[id]
	if e == nil {
		cancel()
		return nil, ctx, cancel
	}
	stop := context.AfterFunc(e.current, cancel)
	return s.Tenants().Get(id), ctx, func() { stop(); cancel() }
}

// Edit is one caller's turn to change a share. It must be closed.
type Edit struct {
	// Tenant is the share as it now stands.
	*tenant.Tenant
	store *Store
	entry *entry
}

// Add books the share that admit gives, in memory only, and opens an Edit of it.
// If old is not nil, the new share takes its room in the same step: admit does not
// see it, and the caller must then Remove it before it saves the new one.
func (s *Store) Add(old *Edit, admit func(*tenant.Set) (*tenant.Tenant, error)) (*Edit, error) {
	defer s.changed()
	s.mu.Lock()
	defer s.mu.Unlock()
	others := s.Tenants()
	if old != nil {
		if err := old.mayMove(ended); err != nil {
			return nil, err
		}
		others = others.Without(old.Share.ID)
	}
	t, err := admit(others)
	if err != nil {
		return nil, err
	}
	t.State = client.StatePreparing
	e := &Edit{t, s, newEntry()}
	e.entry.turn <- struct{}{}
	s.entries[t.Share.ID] = e.entry
	s.tenants.Store(others.With(t))
	return e, nil
}

// Edit waits for its turn to change a share.
func (s *Store) Edit(ctx context.Context, id share.ID) (*Edit, error) {
	s.mu.Lock()
	entry := s.entries[id]
	s.mu.Unlock()
	if entry == nil {
		return nil, ErrEnded
	}
	select {
	case entry.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting for another change to share %s: %w", id, context.Cause(ctx))
	}
	e := &Edit{s.Tenants().Get(id), s, entry}
	if e.Tenant == nil {
		e.Close()
		return nil, ErrEnded
	}
	return e, nil
}

// Close lets others change the share.
func (e *Edit) Close() {
	<-e.entry.turn
}

func (e *Edit) mayMove(to client.State) error {
	if !slices.Contains(moves[e.State], to) {
		return fmt.Errorf("share %s is %s, and cannot become %s", e.Share.ID, e.State, to)
	}
	return nil
}

// Save writes the share's next record to the ledger, and then makes it the current one.
// It must book no more than the last.
func (e *Edit) Save(next *tenant.Tenant) error {
	if err := e.mayMove(next.State); err != nil {
		return err
	}
	if err := e.store.ledger.Put(next.Record); err != nil {
		return err
	}
	return e.Move(next)
}

// Move is Save for a change that a restart works out for itself, so it needs no disk.
func (e *Edit) Move(next *tenant.Tenant) error {
	if err := e.mayMove(next.State); err != nil {
		return err
	}
	e.publish(next)
	return nil
}

// Resize is Save for a record that may book more. It books the larger of the old and new sizes until the new one is on disk.
func (e *Edit) Resize(next *tenant.Tenant) error {
	was, both := e.Tenant, next.In(next.State)
	for i, old := range was.Share.GPUs {
		g := &both.Share.GPUs[i]
		g.Cap, g.Limit, g.Compute = max(old.Cap, g.Cap), max(old.Limit, g.Limit), max(old.Compute, g.Compute)
	}
	if err := e.Move(both); err != nil {
		return err
	}
	err := e.Save(next)
	if err != nil {
		e.publish(was)
	}
	return err
}

// Remove ends the share. It does so even if the record cannot be removed, and then gives
// that error: the next start of the daemon finds that the tenant has gone.
func (e *Edit) Remove() error {
	if err := e.mayMove(ended); err != nil {
		return err
	}
	defer e.publish(nil)
	return e.store.ledger.Remove(e.Share.ID)
}

// publish replaces the share with next, which is nil at its end.
func (e *Edit) publish(next *tenant.Tenant) {
	s := e.store
	defer s.changed()
	s.mu.Lock()
	defer s.mu.Unlock()
	if next == nil {
		s.tenants.Store(s.Tenants().Without(e.Share.ID))
		delete(s.entries, e.Share.ID)
	} else {
		s.tenants.Store(s.Tenants().With(next))
		e.Tenant = next
	}
	e.entry.replace()
	e.entry.current, e.entry.replace = context.WithCancel(context.Background())
}
