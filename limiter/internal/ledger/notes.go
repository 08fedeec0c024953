package ledger

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/internal/proc"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Note is a record that books nothing, and matters only until the next boot.
type Note interface {
	// file gives its name in the ledger, whose extension tells its type.
	file() string
	usable(boot string) bool
}

// Queued is a request in the queue. It books nothing: the record only keeps its place over a restart.
// The caller of one that is damaged joins the queue again at its end.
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

func (q Queued) file() string { return string(q.ID) + ".queued" }

func (q Queued) usable(boot string) bool { return q.Boot == boot && q.Ask.Request.Wait != nil }

// Made says that a partition is ours to destroy. It is written before the partition is made and removed
// after it is destroyed, so it outlives both its share and any crash. A partition with no such record, or a
// damaged one, is someone else's: to leave a partition of ours does less harm than to destroy another's.
type Made struct {
	Version int    `json:"version"`
	Boot    string `json:"boot"`
	GPU     string `json:"gpu"`
	// Partition has no UUID until it is whole.
	Partition share.Partition `json:"partition"`
}

func (m Made) file() string { return fmt.Sprintf("%s.%d.partition", m.GPU, m.Partition.Start) }

func (m Made) usable(boot string) bool { return m.Boot == boot }

// PutNote writes a note whole, or leaves the old one as it was.
func (l *Ledger) PutNote(n Note) error {
	return l.write(filepath.Join(l.dir, n.file()), n)
}

// RemoveNote takes a note away, if it is there.
func (l *Ledger) RemoveNote(n Note) error {
	return remove(filepath.Join(l.dir, n.file()))
}

// LoadNotes reads the notes of one type, and removes those that are damaged or of another boot.
func LoadNotes[T Note](l *Ledger, boot string) (all []T, err error) {
	entries, err := os.ReadDir(l.dir)
	for _, entry := range entries {
		var note T
		path := filepath.Join(l.dir, entry.Name())
		if filepath.Ext(path) != filepath.Ext(note.file()) {
			continue
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		if json.Unmarshal(data, &note) == nil && note.usable(boot) && note.file() == entry.Name() {
			all = append(all, note)
		} else if err := remove(path); err != nil {
			return nil, err
		}
	}
	return all, err
}
