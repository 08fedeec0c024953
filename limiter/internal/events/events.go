// Package events keeps the node's latest events, in memory and in a file.
package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// Kept is how many events a journal remembers. Its file holds twice that at most.
const Kept = 1000

// Journal is a bounded list of events. Adding to it never waits for the disk or
// the log, so that neither can delay a kill.
type Journal struct {
	mu      sync.Mutex
	events  []client.Event // guarded by mu
	changed chan struct{}  // closed and replaced at each event; guarded by mu

	stop func()
}

// Path gives the journal's file in a state folder.
func Path(stateDir string) string {
	return filepath.Join(stateDir, "events.jsonl")
}

// Open reads the journal at path, a JSON object a line, and goes on writing it
// until Close. It passes over lines that a crash tore.
func Open(path string, log logrus.FieldLogger) (*Journal, error) {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	j := &Journal{changed: make(chan struct{})}
	for line := range bytes.Lines(data) {
		var event client.Event
		if json.Unmarshal(line, &event) == nil && event.Seq > j.last() {
			j.keep(event)
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	var writer sync.WaitGroup
	after := j.last()
	writer.Go(func() { j.write(ctx, after, path, log) })
	j.stop = func() { cancel(); writer.Wait() }
	return j, nil
}

// Close writes what is not yet written.
func (j *Journal) Close() {
	j.stop()
}

// Add gives an event its number and time, and records it.
func (j *Journal) Add(event client.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	event.Seq, event.Time = j.last()+1, time.Now()
	j.keep(event)
	close(j.changed)
	j.changed = make(chan struct{})
}

func (j *Journal) last() uint64 {
	if len(j.events) == 0 {
		return 0
	}
	return j.events[len(j.events)-1].Seq
}

func (j *Journal) keep(event client.Event) {
	j.events = append(j.events[max(len(j.events)+1-Kept, 0):], event)
}

// After gives the events whose number is above seq. If there are none it waits
// for one, until ctx ends.
func (j *Journal) After(ctx context.Context, seq uint64) []client.Event {
	for {
		ended := ctx.Err() != nil
		j.mu.Lock()
		first := slices.IndexFunc(j.events, func(e client.Event) bool { return e.Seq > seq })
		found := []client.Event{}
		if first >= 0 {
			found = append(found, j.events[first:]...)
		}
		changed := j.changed
		j.mu.Unlock()
		if len(found) > 0 || ended {
			return found
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// write logs and saves each event after seq, until ctx ends.
func (j *Journal) write(ctx context.Context, seq uint64, path string, log logrus.FieldLogger) {
	room := 0 // the first write replaces the file, and any torn line with it
	for {
		batch := j.After(ctx, seq)
		if len(batch) == 0 {
			return
		}
		seq = batch[len(batch)-1].Seq
		var err error
		if room -= len(batch); room >= 0 {
			err = appendTo(path, encode(batch))
		} else {
			kept := slices.DeleteFunc(j.After(ctx, 0), func(e client.Event) bool { return e.Seq > seq })
			room, err = Kept, renameio.WriteFile(path, encode(kept), 0o600)
		}
		if err != nil {
			room = 0
			log.WithError(err).Error("events may not survive a restart")
		}
		for _, event := range batch {
			log.WithField("event", event.Kind).Warn(event.Message)
		}
	}
}

func encode(events []client.Event) []byte {
	var lines bytes.Buffer
	for _, event := range events {
		_ = json.NewEncoder(&lines).Encode(event) // plain data always encodes
	}
	return lines.Bytes()
}

func appendTo(path string, data []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}
