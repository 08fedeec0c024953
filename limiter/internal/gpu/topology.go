package gpu

import (
	"context"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// readTopology sets the cards' Distances. Two cards leave no choice, and if a card hangs all count as equally near.
func (d *Driver) readTopology() {
	if len(d.Cards) < 3 || !d.has("nvmlDeviceGetP2PStatus") || !d.has("nvmlDeviceGetTopologyCommonAncestor") {
		return
	}
	rows, _ := Await(context.Background(), 2*Timeout, func() ([][]int, error) {
		rows := make([][]int, len(d.Cards))
		for i, c := range d.Cards {
			rows[i] = make([]int, len(d.Cards))
			for j, other := range d.Cards[:i] {
				rows[i][j] = c.distanceTo(other)
				rows[j][i] = rows[i][j]
			}
		}
		return rows, nil
	})
	for i, row := range rows {
		d.Cards[i].Distances = row
	}
}

func (c *Card) distanceTo(other *Card) int {
	const overNVLink, perLevel = 1, 10 // NVML's levels are 0 for one board, 10 for one PCIe switch, and so on
	level := nvml.TOPOLOGY_SYSTEM
	if c.Err == nil && other.Err == nil {
		if status, ret := c.device.GetP2PStatus(other.device, nvml.P2P_CAPS_INDEX_NVLINK); ret == nvml.SUCCESS && status == nvml.P2P_STATUS_OK {
			return overNVLink
		}
		if found, ret := c.device.GetTopologyCommonAncestor(other.device); ret == nvml.SUCCESS {
			level = found
		}
	}
	return overNVLink + 1 + int(level)/perLevel
}
