package ledger

import (
	"encoding/json"
	"fmt"
	"os"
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
	entries, err := os.ReadDir(l.dir)
	var all []Made
	for _, entry := range entries {
		path := filepath.Join(l.dir, entry.Name())
		if filepath.Ext(path) != madeSuffix {
			continue
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var m Made
		if json.Unmarshal(data, &m) == nil && m.Boot == boot && l.madePath(m) == path {
			all = append(all, m)
		} else if err := remove(path); err != nil {
			return nil, err
		}
	}
	return all, err
}
