package ledger

import (
	"encoding/json"
	"os"
	"path/filepath"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Usage is each share's peaks and counts, in the order of its cards, so that a restart does not lose them.
type Usage map[share.ID][]client.Use

func (l *Ledger) usagePath() string {
	return filepath.Join(l.dir, "all.usage")
}

// PutUsage replaces the figures of all shares.
func (l *Ledger) PutUsage(usage Usage) error {
	return l.write(l.usagePath(), usage)
}

// LoadUsage gives none if the file is missing or damaged. The counts then start again from zero.
func (l *Ledger) LoadUsage() (usage Usage) {
	if data, err := os.ReadFile(l.usagePath()); err != nil || json.Unmarshal(data, &usage) != nil {
		return nil
	}
	return usage
}
