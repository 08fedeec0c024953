package events

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// The daemon of commit 95c7a4e wrote the file.
func TestEventsOfBorrowingAndParkingOpenWholeAndSurviveARewrite(t *testing.T) {
	stored, err := os.ReadFile("testdata/95c7a4e/events.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "events.jsonl")
	if err := os.WriteFile(path, stored, 0o600); err != nil {
		t.Fatal(err)
	}
	log := logrus.New()
	log.SetOutput(io.Discard)
	journal, err := Open(path, log)
	if err != nil {
		t.Fatal(err)
	}
	// The first new event makes the journal write out all that it has read.
	journal.Add(client.Event{Kind: client.EventWarning})
	var kinds []client.EventKind
	for _, event := range journal.After(t.Context(), 0) {
		kinds = append(kinds, event.Kind)
	}
	journal.Close()

	want := []client.EventKind{
		client.EventOutsider, client.EventPark, client.EventWake, client.EventPark, client.EventKill,
		client.EventSet, client.EventRefused, client.EventStop, client.EventWarning,
	}
	if !slices.Equal(kinds, want) {
		t.Errorf("the events are %v, want %v", kinds, want)
	}
	if got, _ := os.ReadFile(path); !bytes.HasPrefix(got, append(stored, `{"seq":9,`...)) {
		t.Errorf("the file was rewritten as\n%s", got)
	}
}
