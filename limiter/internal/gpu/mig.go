package gpu

import (
	"time"

	"gpu-shared.io/gpu-shared/limiter/internal/mig"
)

// changePatience is how long the driver may take to change a card's partitions
// or mode. The methods that ask for that give ErrHung rather than block.
const changePatience = 20 * time.Second

// Layout gives the card's partitioning, or nil if it can have none.
func (c *Card) Layout() (*mig.Layout, error) {
	if !c.driver.has("nvmlDeviceGetMigMode") {
		return nil, nil //nolint:nilnil // the driver is older than MIG
	}
	return mig.Read(c.device, c.Total)
}

// CreatePartition is mig.Create on this card.
func (c *Card) CreatePartition(p mig.Profile, start int) (mig.Instance, error) {
	return within(changePatience, func() (mig.Instance, error) { return mig.Create(c.device, p, start) })
}

// DestroyPartition is mig.Destroy on this card.
func (c *Card) DestroyPartition(instance mig.Instance) error {
	_, err := within(changePatience, func() (struct{}, error) { return struct{}{}, mig.Destroy(c.device, instance) })
	return err
}

// SetMIGMode is mig.SetMode on this card.
func (c *Card) SetMIGMode(enabled bool) error {
	_, err := within(changePatience, func() (struct{}, error) { return struct{}{}, mig.SetMode(c.device, enabled) })
	return err
}
