package store

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const cardSize = 100

var errFull = errors.New("no room")

// disk is a ledger of caps, which calls before ahead of each write.
type disk struct {
	before func(share.ID) error

	mu   sync.Mutex
	caps map[share.ID]share.Bytes
	most share.Bytes
}

func (d *disk) Put(r ledger.Record) error {
	if err := d.before(r.Share.ID); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.caps[r.Share.ID] = r.Share.GPUs[0].Cap
	var sum share.Bytes
	for _, size := range d.caps {
		sum += size
	}
	d.most = max(d.most, sum)
	return nil
}

func (d *disk) Remove(id share.ID) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.caps, id)
	return nil
}

func newStore(before func(share.ID) error) (*Store, *disk) {
	d := &disk{before: before, caps: map[share.ID]share.Bytes{}}
	return New(d), d
}

func fits(size share.Bytes) func(*tenant.Set) error {
	return func(others *tenant.Set) error {
		sum := size
		for _, t := range others.All() {
			sum += t.Share.GPUs[0].Cap
		}
		if sum > cardSize {
			return errFull
		}
		return nil
	}
}

// start books a running share, or leaves nothing.
func start(s *Store, id share.ID, size share.Bytes) error {
	e, err := s.Add(nil, func(others *tenant.Set) (*tenant.Tenant, error) {
		return &tenant.Tenant{Record: ledger.Record{Share: share.Share{ID: id, GPUs: []share.GPU{{Cap: size}}}}}, fits(size)(others)
	})
	if err != nil {
		return err
	}
	defer e.Close()
	if err := e.Save(e.In(client.StateRunning)); err != nil {
		return errors.Join(err, e.Remove())
	}
	return nil
}

func TestSlowDiskHoldsUpOnlyItsOwnShare(t *testing.T) {
	writing, written := make(chan struct{}), make(chan struct{})
	s, _ := newStore(func(id share.ID) error {
		if id == "slow" {
			close(writing)
			<-written
		}
		return nil
	})
	slow := make(chan error)
	go func() { slow <- start(s, "slow", 60) }()
	<-writing

	if err := start(s, "fast", 40); err != nil {
		t.Errorf("another share gave %v", err)
	}
	if err := start(s, "extra", 1); !errors.Is(err, errFull) {
		t.Errorf("the room of the share being written gave %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := s.Edit(ctx, "slow"); !errors.Is(err, context.Canceled) {
		t.Errorf("a second edit of it gave %v", err)
	}
	close(written)
	if err := <-slow; err != nil {
		t.Error(err)
	}
}

func TestRunningShareEndsOnlyByDrainingAndItsWatchersHear(t *testing.T) {
	s, _ := newStore(func(share.ID) error { return nil })
	if err := start(s, "a", 1); err != nil {
		t.Fatal(err)
	}
	_, unchanged, stop := s.Watch(t.Context(), "a")
	defer stop()
	e, _ := s.Edit(t.Context(), "a")
	if e.Remove() == nil || e.Move(e.In(client.StateBooked)) == nil || unchanged.Err() != nil {
		t.Fatal("a running share made a move that the table lacks")
	}
	if err := errors.Join(e.Move(e.In(client.StateDraining)), e.Remove()); err != nil {
		t.Fatal(err)
	}
	e.Close()
	<-unchanged.Done()
	if _, err := s.Edit(t.Context(), "a"); !errors.Is(err, ErrEnded) {
		t.Errorf("an edit after its end gave %v", err)
	}
}

func TestEveryStateLeadsToTheEnd(t *testing.T) {
	for state := range moves {
		reached := []client.State{state}
		for i := 0; i < len(reached); i++ {
			for _, next := range moves[reached[i]] {
				if !slices.Contains(reached, next) {
					reached = append(reached, next)
				}
			}
		}
		if !slices.Contains(reached, ended) {
			t.Errorf("a share that is %s can never end", state)
		}
	}
}

// The ledger is what a restart would find, so it must fit the card after every write.
func TestLedgerNeverOverbooksWhateverFailsOrOverlaps(t *testing.T) {
	var mu sync.Mutex
	faults := rand.New(rand.NewPCG(1, 1))
	s, d := newStore(func(share.ID) error {
		runtime.Gosched()
		mu.Lock()
		defer mu.Unlock()
		if faults.IntN(5) == 0 {
			return errors.New("the disk is full")
		}
		return nil
	})
	var workers sync.WaitGroup
	for worker := range 8 {
		workers.Go(func() {
			random := rand.New(rand.NewPCG(2, uint64(worker)))
			for i := range 1000 {
				size := share.Bytes(1 + random.IntN(cardSize/2))
				_ = start(s, share.ID(fmt.Sprint(worker, ".", i)), size)
				all := s.Tenants().All()
				if len(all) == 0 {
					continue
				}
				e, err := s.Edit(t.Context(), all[random.IntN(len(all))].Share.ID)
				if err != nil {
					continue
				}
				if next := e.In(e.State); random.IntN(2) == 0 {
					next.Share.GPUs[0].Cap = min(size, e.Share.GPUs[0].Cap) // the scheduler finds the room for growth
					_ = e.Resize(next)
				} else if err := errors.Join(e.Move(e.In(client.StateDraining)), e.Remove()); err != nil {
					t.Error(err)
				}
				e.Close()
			}
		})
	}
	workers.Wait()
	if d.most != cardSize || len(d.caps) != len(s.Tenants().All()) {
		t.Errorf("the ledger booked %d of %d at most, and has %d of %d shares", d.most, cardSize, len(d.caps), len(s.Tenants().All()))
	}
	for _, left := range s.Tenants().All() {
		if d.caps[left.Share.ID] != left.Share.GPUs[0].Cap {
			t.Errorf("the ledger has %d for %+v", d.caps[left.Share.ID], left.Share)
		}
	}
}
