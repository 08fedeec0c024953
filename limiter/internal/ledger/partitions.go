package ledger

import (
	"fmt"
	"path/filepath"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// Made says that a partition is ours to destroy. It is written before the
// partition is made and removed after it is destroyed, so it outlives both its
// share and any crash. A partition with no such record is someone else's.
type Made struct {
	Version int    `json:"version"`
	Boot    string `json:"boot"`
	GPU     string `json:"gpu"`
	// Partition has no UUID until it is whole.
	Partition share.Partition `json:"partition"`
}

const madeSuffix = ".partition"

func (l *Ledger) madePath(m Made) string {
	return filepath.Join(l.dir, fmt.Sprintf("%s.%d%s", m.GPU, m.Partition.Start, madeSuffix))
}

// PutMade writes a partition's record whole, or leaves the old one as it was.
func (l *Ledger) PutMade(m Made) error {
	m.Version = version
	return l.write(l.madePath(m), m)
}

// RemoveMade takes a partition's record away, if it is there.
func (l *Ledger) RemoveMade(m Made) error {
	return remove(l.madePath(m))
}

// LoadMade reads the records of this boot, and removes the others, as no
// partition survives a reboot. One that is damaged is removed too: to leave a
// partition of ours does less harm than to destroy another's.
func (l *Ledger) LoadMade(boot string) ([]Made, error) {
	return loadAll(l, madeSuffix, func(m Made, path string) bool { return m.Boot == boot && l.madePath(m) == path })
}
