package events

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// The daemon of commit 95c7a4e wrote the file.
func TestEventsOfBorrowingAndParkingOpenWholeAndSurviveARewrite(t *testing.T) {
	journal, path, stored := openCopy(t, "testdata/95c7a4e/events.jsonl")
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
