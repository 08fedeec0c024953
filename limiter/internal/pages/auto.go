package pages

import "gpu-shared.io/gpu-shared/limiter/share"

// Demand is what a tenant's library counts against its cap on one card, and what its processes wait for.
type Demand struct {
	Charged share.Bytes
	// Want is the sum of what they wait for, and LeastWant the least that one of them does.
	Want, LeastWant share.Bytes
}

// Demand reads the usage page anew.
func (p *Pages) Demand(gpu int) (d Demand) {
	p.onGPU(gpu, func(g *limitsGPU) { d.Charged = share.Bytes(g.strays.Load() + g.returning.Load()) })
	for _, a := range new(Reader).Accounts(nil, p, gpu) {
		charge := p.Charge(gpu, a) + a.Claim
		if charge+a.Want == 0 || !p.Alive(a.Slot) {
			continue
		}
		if d.Charged, d.Want = d.Charged+charge, d.Want+a.Want; a.Want > 0 && (d.LeastWant == 0 || a.Want < d.LeastWant) {
			d.LeastWant = a.Want
		}
	}
	return d
}

// BeginBooking starts a round in which the calls that wait for more memory are answered. Each call that was
// waiting by then, on a GPU that is passed to Refuse, gives up.
func (p *Pages) BeginBooking() {
	p.ifMapped(func(page *limitsPage) { page.bookings.Add(1) })
}

// Refuse is for a round that could not book what was wanted.
func (p *Pages) Refuse(gpu int) {
	p.ifMapped(func(page *limitsPage) { page.gpus[gpu].refusedAt.Store(uint64(page.bookings.Load())) })
}

// EndBooking has the calls that wait look again.
func (p *Pages) EndBooking() {
	p.ifMapped(func(page *limitsPage) {
		page.bookings.Add(1)
		wakeAll(&page.bookings)
	})
}

// SetBookable tells an auto share the cap that it could have now.
func (p *Pages) SetBookable(gpu int, size share.Bytes) {
	p.onGPU(gpu, func(g *limitsGPU) { storeIfChanged(&g.bookable, uint64(size)) })
}

// SetNumbers tells the library of an exec by which numbers CUDA_VISIBLE_DEVICES names its cards. numbers may be nil.
func (p *Pages) SetNumbers(numbers []int) {
	const unnumbered = 255
	p.ifMapped(func(page *limitsPage) {
		for gpu := range p.gpus {
			if page.numbers[gpu] = unnumbered; numbers != nil {
				page.numbers[gpu] = uint8(min(numbers[gpu]+1, unnumbered))
			}
		}
	})
}
