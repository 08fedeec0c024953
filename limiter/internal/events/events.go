// Package events keeps the node's latest events, in memory and in a file.
package events

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Kept is how many events a journal remembers. Its file holds twice that at most.
const Kept = 1000

// Journal is a bounded list of events. Adding to it never waits for the disk or
// the log, so that neither can delay a kill.
type Journal struct {
	mu      sync.Mutex
	events  []client.Event       // guarded by mu
	changed chan struct{}        // closed and replaced at each event; guarded by mu
	lately  map[string]time.Time // when AddSeldom last took each key; guarded by mu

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
	j := &Journal{changed: make(chan struct{}), lately: map[string]time.Time{}}
	for line := range bytes.Lines(data) {
		var event client.Event
		if json.Unmarshal(line, &event) == nil && event.Seq > j.last() {
			j.keep(event)
		}
	}
	reserve(path)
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

// AddSeldom is Add, but for at most one event a minute under each key.
func (j *Journal) AddSeldom(key string, event client.Event) {
	j.mu.Lock()
	maps.DeleteFunc(j.lately, func(_ string, at time.Time) bool { return time.Since(at) > time.Minute })
	_, recent := j.lately[key]
	if !recent {
		j.lately[key] = time.Now()
	}
	j.mu.Unlock()
	if !recent {
		j.Add(event)
	}
}

// AddAbout records a refusal or a warning, in a message that names the owner.
func (j *Journal) AddAbout(kind client.EventKind, owner share.Owner, user, message string) {
	if !strings.Contains(message, owner.String()) {
		message = fmt.Sprintf("%v: %s", owner, message)
	}
	event := client.Event{Kind: kind, Owner: owner, User: user, Message: message}
	if owner.Kind == share.KindContainer || owner.Kind.OnHost() {
		j.Add(event)
	} else { // Kubernetes asks again and again
		j.AddSeldom(fmt.Sprint(kind, owner.Kind, owner.ID), event)
	}
}

func (j *Journal) last() uint64 {
	if len(j.events) == 0 {
		return 0
	}
	return j.events[len(j.events)-1].Seq
}

var noticeKinds = []client.EventKind{
	client.EventRefused, client.EventWarning, client.EventStop, client.EventOutsider, client.EventPark, client.EventWake,
	client.EventTimeLimit, client.EventLeftQueue, client.EventSet,
}

// keep makes room among the refusals and the like first, once those are half of all.
// Any user can cause them, and they must not push out the record of a kill.
func (j *Journal) keep(event client.Event) {
	if len(j.events) == Kept {
		oldest, notices := 0, 0
		for i, e := range slices.Backward(j.events) {
			if slices.Contains(noticeKinds, e.Kind) {
				oldest, notices = i, notices+1
			}
		}
		if notices < Kept/2 {
			oldest = 0
		}
		j.events = slices.Delete(j.events, oldest, oldest+1)
	}
	j.events = append(j.events, event)
}

// After gives the events whose number is above seq. If there are none it waits
// for one, until ctx ends.
func (j *Journal) After(ctx context.Context, seq uint64) []client.Event {
	for {
		ended := ctx.Err() != nil
		j.mu.Lock()
		first := sort.Search(len(j.events), func(i int) bool { return j.events[i].Seq > seq })
		found := append([]client.Event{}, j.events[first:]...)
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
