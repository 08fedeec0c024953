package node

import (
	"fmt"
	"os"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/pages"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/internal/tenant"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// restore takes up the shares whose tenants still run, and clears away the rest
// and whatever a crash left half made.
func (n *Node) restore() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	records, torn, err := n.ledger.Load()
	if err != nil {
		return err
	}
	partitions, err := n.ledger.LoadMade(n.boot)
	if err != nil {
		return err
	}
	for _, m := range partitions {
		n.made = append(n.made, &made{Made: m})
	}
	for _, path := range torn {
		n.Events.Add(client.Event{
			Kind: client.EventLostShare,
			Message: fmt.Sprintf("the record %q is damaged. If its tenant runs, it keeps its cap but is not watched, "+
				"and counts as having no share; restart it", path),
		})
	}

	var live []*tenant.Tenant
	for _, r := range records {
		if r.Boot == n.boot && !ended(r) {
			live = append(live, n.reopen(r))
		} else if err := n.ledger.Remove(r.Share.ID); err != nil {
			n.log(&r.Share).WithError(err).Error("its record is left")
		}
	}
	tenants := tenant.NewSet(live...)
	n.tenants.Store(tenants)
	for _, t := range live {
		n.keep(t)
	}
	go n.renewAllDriverLimits()

	dirs, err := os.ReadDir(n.sharesDir())
	for _, dir := range dirs {
		if id := share.ID(dir.Name()); tenants.Get(id) == nil {
			if err := pages.Remove(n.shareDir(id)); err != nil {
				n.options.Log.WithError(err).Error("the pages of an ended share are left")
			}
		}
	}
	return err
}

func ended(r ledger.Record) bool {
	switch {
	case r.Held():
		return false
	case len(r.Bindings) == 0 && r.Share.Owner.Kind != share.KindExec:
		return !r.Detached && r.Caller.Gone()
	default:
		return (&tenant.Tenant{Record: r}).Gone(proc.ID{})
	}
}

func (n *Node) reopen(r ledger.Record) *tenant.Tenant {
	if r.Share.Partitioned() {
		return &tenant.Tenant{Record: r, Pages: new(pages.Pages)}
	}
	p, err := pages.Open(n.shareDir(r.Share.ID), len(r.Share.GPUs))
	if err != nil {
		n.log(&r.Share).WithError(err).Warn("its pages are lost; it stays booked and watched, and its library goes by estimates")
		p = new(pages.Pages)
	}
	for i, g := range r.Share.GPUs {
		p.SetCap(i, g.Cap) // a crash may have cut a change short
	}
	return &tenant.Tenant{Record: r, Pages: p}
}

func (n *Node) renewAllDriverLimits() {
	n.changing.Lock()
	defer n.changing.Unlock()
	for _, t := range n.tenants.Load().All() {
		if err := n.renewDriverLimits(t.Record); err != nil {
			n.log(&t.Share).WithError(err).Warn("the driver did not take the cap")
		}
	}
}
