// Package partition makes and destroys MIG partitions, and changes a card's MIG mode.
//
// Each of these calls can take the driver many seconds, or never return. So each runs
// in a goroutine of its own with no lock held, and is followed to its end even if
// the caller has given up.
package partition

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
	"gpu-shared.io/gpu-shared/limiter/internal/cards"
	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
	"gpu-shared.io/gpu-shared/limiter/internal/mig/instances"
	"gpu-shared.io/gpu-shared/limiter/internal/store"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// changeTimeout is how long a caller waits for the driver to make a partition or change the mode.
	changeTimeout = 20 * time.Second
	// leaveTime is how long the driver may hold on to a partition whose last process has ended.
	leaveTime = 3 * time.Second
)

// Options are what Partitions works with.
type Options struct {
	Cards  cards.Cards
	Store  *store.Store
	Ledger *ledger.Ledger
	Boot   string
	// Standalone is for a node inside one exec, which makes no partitions.
	Standalone bool
	Report     func(client.Event)
	Log        logrus.FieldLogger
}

// Partitions is the partitions that this node has made.
type Partitions struct {
	Options
	ctx context.Context // ends when the node closes

	// mu is held over memory alone. It may be taken under the store's lock.
	mu        sync.Mutex
	made      []*made              // guarded by mu
	switching map[*cards.Card]bool // cards whose mode is being changed; guarded by mu
}

// made is a partition of ours. Its fields are guarded by Partitions.mu.
type made struct {
	ledger.Made
	creating bool
	// orphaned is when it was found to have no share. From then on it is being destroyed.
	orphaned time.Time
}

// Open reads which partitions are ours. It destroys none until Reclaim, and none after ctx ends.
func Open(ctx context.Context, options Options) (*Partitions, error) {
	p := &Partitions{Options: options, ctx: ctx, switching: map[*cards.Card]bool{}}
	records, err := ledger.LoadNotes[ledger.Made](p.Ledger, p.Boot)
	for _, r := range records {
		p.made = append(p.made, &made{Made: r})
	}
	return p, err
}

func samePlace(a, b share.Partition) bool {
	return a.Profile == b.Profile && a.Start == b.Start
}

// holder gives the tenant that has a partition, or nil.
func holder(tenants *tenant.Set, uuid string, p share.Partition) *tenant.Tenant {
	for _, t := range tenants.On(uuid) {
		if samePlace(t.Share.GPUs[0].Partition, p) {
			return t
		}
	}
	return nil
}

// Create makes the partition that a booked share names, and gives its UUID. After an
// error the caller must end the share and call Reclaim, for whatever was or will be made.
func (p *Partitions) Create(ctx context.Context, g share.GPU) (string, error) {
	c := p.Cards.Get(g.UUID)
	profile, ok := profileOf(c.View().MIG, g.Partition)
	if !ok {
		return "", admit.Refuse(client.CodeInternal, "%v has just left MIG mode; try again", c.Card)
	}
	m := &made{Made: ledger.Made{Version: ledger.Version, Boot: p.Boot, GPU: g.UUID, Partition: g.Partition}, creating: true}
	p.locked(func() { p.made = append(p.made, m) })
	uuid, err := gpu.Await(ctx, changeTimeout, func() (string, error) { return p.create(c, profile, m) })
	if err != nil {
		return "", admit.Refuse(client.CodeInternal, "making a %s partition on %v: %v; see `gpu-shared mig list`, and try again", profile.Name, c.Card, err)
	}
	return uuid, nil
}

func (p *Partitions) create(c *cards.Card, profile mig.Profile, m *made) (string, error) {
	defer p.Reclaim() // its share may have ended meanwhile
	record := m.Made
	if err := p.Ledger.PutNote(record); err != nil {
		p.forget(m)
		return "", err
	}
	instance, err := c.Card.CreatePartition(profile, record.Partition.Start)
	if errors.Is(err, instances.ErrNothingMade) {
		p.forget(m) // someone else may have just taken that place
		return "", err
	}
	if err == nil {
		record.Partition.UUID = instance.UUID
		err = p.Ledger.PutNote(record)
	}
	p.locked(func() { m.Made, m.creating = record, false })
	return instance.UUID, err
}

// Instance gives a share's partition as it now is on its card.
func (p *Partitions) Instance(ctx context.Context, s *share.Share) (*gpu.Card, mig.Instance, error) {
	own := p.Cards.Of(s)
	own.Sample(ctx)
	for _, c := range own {
		if layout := c.View().MIG; layout != nil {
			if instance, ok := layout.Find(s.GPUs[0].Partition); ok && instance.UUID == s.GPUs[0].Partition.UUID {
				return c.Card, instance, nil
			}
		}
	}
	return nil, mig.Instance{}, admit.Refuse(client.CodeInternal, "the partition of %v has gone; see `gpu-shared mig list`, and create it again", s.Owner)
}

// Reclaim starts to destroy each partition of ours that no share has.
func (p *Partitions) Reclaim() {
	// Under the store's lock, because until now a new share may take one over.
	p.Store.Locked(func(tenants *tenant.Set) {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, m := range p.made {
			if !m.creating && m.orphaned.IsZero() && holder(tenants, m.GPU, m.Partition) == nil {
				m.orphaned = time.Now()
				go p.reclaim(m)
			}
		}
	})
}

// reclaim tries often while the driver lets go of the last tenant, and then seldom.
func (p *Partitions) reclaim(m *made) {
	var err error
	try := func() bool { err = p.destroy(m.Made); return err == nil }
	if !retry.For(p.ctx, leaveTime, 20*time.Millisecond, try) {
		p.Log.WithError(err).Infof("the %s partition of %s cannot be destroyed yet", m.Partition.Profile, m.GPU)
		if !retry.Until(p.ctx, time.Second, try) {
			return
		}
	}
	p.forget(m)
}

func (p *Partitions) destroy(m ledger.Made) error {
	c := p.Cards.Get(m.GPU)
	if c == nil {
		return gpu.ErrHung
	}
	cards.Cards{c}.Sample(p.ctx)
	view := c.View()
	if err := errors.Join(view.Err, p.ctx.Err()); err != nil || view.MIG == nil {
		return err
	}
	instance, exists := view.MIG.Find(m.Partition)
	replaced := instance.UUID != "" && m.Partition.UUID != "" && instance.UUID != m.Partition.UUID
	if !exists || replaced {
		return nil
	}
	// Once we forget it, a view that still had it would offer it as someone else's.
	defer cards.Cards{c}.Sample(p.ctx)
	return c.Card.DestroyPartition(instance)
}

func (p *Partitions) forget(m *made) {
	if err := p.Ledger.RemoveNote(m.Made); err != nil {
		p.Log.WithError(err).Error("the record of a partition is left")
	}
	p.locked(func() { p.made = slices.DeleteFunc(p.made, func(other *made) bool { return other == m }) })
}

func (p *Partitions) locked(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}
