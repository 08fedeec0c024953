package events

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/limiter/client"
)

// openCopy opens a journal on a copy of a stored file.
func openCopy(t *testing.T, file string) (journal *Journal, path string, stored []byte) {
	t.Helper()
	stored, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	path = filepath.Join(t.TempDir(), "events.jsonl")
	if err := os.WriteFile(path, stored, 0o600); err != nil {
		t.Fatal(err)
	}
	log := logrus.New()
	log.SetOutput(io.Discard)
	journal, err = Open(path, log)
	if err != nil {
		t.Fatal(err)
	}
	return journal, path, stored
}

// The first release's daemon wrote the file.
func TestReleasedEventsOpenWholeAndSurviveARewrite(t *testing.T) {
	journal, path, released := openCopy(t, "testdata/released.jsonl")
	// The first new event makes the journal write out all that it has read.
	journal.Add(client.Event{Kind: client.EventSet})
	if added := journal.After(context.Background(), 3); len(added) != 2 || added[1].Seq != 5 {
		t.Errorf("the numbers do not go on from 4: %+v", added)
	}
	journal.Close()
	if got, _ := os.ReadFile(path); !bytes.HasPrefix(got, released) || len(got) == len(released) {
		t.Errorf("the file was rewritten as\n%s", got)
	}
}
