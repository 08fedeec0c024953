package gpu

import "gpu-shared.io/gpu-shared/limiter/internal/mig"

// Layout gives the card's partitioning, or nil if it can have none.
func (c *Card) Layout() (*mig.Layout, error) {
	if !c.driver.has("nvmlDeviceGetMigMode") {
		return nil, nil //nolint:nilnil // the driver is older than MIG
	}
	return mig.Read(c.device, c.Total)
}

// CreatePartition is mig.Create on this card. Like the two below, it blocks until the driver has done.
func (c *Card) CreatePartition(p mig.Profile, start int) (mig.Instance, error) {
	return mig.Create(c.device, p, start)
}

// DestroyPartition is mig.Destroy on this card.
func (c *Card) DestroyPartition(instance mig.Instance) error {
	return mig.Destroy(c.device, instance)
}

// SetMIGMode is mig.SetMode on this card.
func (c *Card) SetMIGMode(enabled bool) error {
	return mig.SetMode(c.device, enabled)
}
