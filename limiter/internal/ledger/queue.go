package ledger

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Queued is a request in the queue. It books nothing: the record only keeps its place over a restart.
type Queued struct {
	Version int      `json:"version"`
	Boot    string   `json:"boot"`
	ID      share.ID `json:"id"`
	// Ask has the node's defaults and its user filled in.
	Ask client.Ask `json:"ask"`
	// UID, UserID and Caller are as in a Record.
	UID    int       `json:"uid"`
	UserID int       `json:"userID,omitempty"`
	Caller proc.ID   `json:"caller"`
	Since  time.Time `json:"since"`
}

const queuedSuffix = ".queued"

func (l *Ledger) queuedPath(id share.ID) string {
	return filepath.Join(l.dir, string(id)+queuedSuffix)
}

// PutQueued writes a request's record whole.
func (l *Ledger) PutQueued(q Queued) error {
	q.Version = version
	return l.write(l.queuedPath(q.ID), q)
}

// RemoveQueued takes a request's record away, if it is there.
func (l *Ledger) RemoveQueued(id share.ID) error {
	return remove(l.queuedPath(id))
}

// LoadQueued reads the requests of this boot, and removes the others. The caller of
// one that is damaged joins the queue again at its end.
func (l *Ledger) LoadQueued(boot string) ([]Queued, error) {
	return loadAll(l, queuedSuffix, func(q Queued, path string) bool {
		return q.Boot == boot && q.Ask.Request.Wait != nil && l.queuedPath(q.ID) == path
	})
}

// loadAll reads the files that have a suffix, and removes those that are damaged or not wanted.
func loadAll[T any](l *Ledger, suffix string, wanted func(record T, path string) bool) ([]T, error) {
	entries, err := os.ReadDir(l.dir)
	var all []T
	for _, entry := range entries {
		path := filepath.Join(l.dir, entry.Name())
		if filepath.Ext(path) != suffix {
			continue
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var record T
		if json.Unmarshal(data, &record) == nil && wanted(record, path) {
			all = append(all, record)
		} else if err := remove(path); err != nil {
			return nil, err
		}
	}
	return all, err
}
