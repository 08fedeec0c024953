package cards

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/google/renameio/v2"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/internal/admit"
)

// cordoning keeps a card's file and its field alike.
var cordoning sync.Mutex

// LoadCordons takes up those that SetCordon has left in dir.
func (all Cards) LoadCordons(dir string) error {
	for _, c := range all {
		if c.Card.UUID == "" {
			continue
		}
		if reason, err := os.ReadFile(filepath.Join(dir, c.Card.UUID)); err == nil {
			c.cordon.Store(new(string(reason)))
		} else if !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("cannot tell whether %v is cordoned: %w", c.Card, err)
		}
	}
	return nil
}

// SetCordon cordons the card, or ends its cordon if reason is nil. The change is on disk first.
func (c *Card) SetCordon(dir string, reason *string) error {
	cordoning.Lock()
	defer cordoning.Unlock()
	path := filepath.Join(dir, c.Card.UUID)
	err := os.MkdirAll(dir, 0o755)
	if reason != nil && err == nil {
		err = renameio.WriteFile(path, []byte(*reason), 0o644, renameio.WithTempDir(dir))
	} else if reason == nil {
		err = os.RemoveAll(path)
	}
	if err != nil {
		return fmt.Errorf("%v stays as it was: %w; check that %s has room", c.Card, err, dir)
	}
	if folder, err := os.Open(dir); err == nil { // a reboot may well come next
		_, _ = folder.Sync(), folder.Close()
	}
	c.cordon.Store(reason)
	return nil
}

// Cordoned reports whether the card is, whatever else may be wrong with it.
func (c *Card) Cordoned() bool {
	return c.cordon.Load() != nil
}

// ApplyCordon comes last in the making of a card's room, since any other problem goes first.
func (c *Card) ApplyCordon(room *admit.Card) {
	if reason := c.cordon.Load(); reason != nil && room.Problem == "" {
		if room.Problem, room.Cordoned = "cordoned", true; *reason != "" {
			room.Problem += ": " + text.Line(*reason)
		}
	}
}
