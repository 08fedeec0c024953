package events

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/sirupsen/logrus/hooks/test"

	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// session opens a journal, adds events to it, closes it, and gives what it then holds.
func session(t *testing.T, path string, count int) []client.Event {
	t.Helper()
	log, _ := test.NewNullLogger()
	j, err := Open(path, log)
	if err != nil {
		t.Fatal(err)
	}
	for range count {
		j.Add(client.Event{Kind: client.EventKill, Message: "killed"})
	}
	j.Close()
	now, cancel := context.WithCancel(t.Context())
	cancel()
	return j.After(now, 0)
}

func TestEventsSurviveARestartAndATornLine(t *testing.T) {
	path := filepath.Join(t.TempDir(), "events")
	session(t, path, 2)
	if err := appendTo(path, []byte(`{"seq":3,"ki`)); err != nil {
		t.Fatal(err)
	}
	session(t, path, 1)
	if got := session(t, path, 0); len(got) != 3 || got[2].Seq != 3 || got[2].Message != "killed" {
		t.Errorf("got %+v", got)
	}
}

func TestJournalIsBounded(t *testing.T) {
	path := filepath.Join(t.TempDir(), "events")
	session(t, path, 5*Kept)
	data, _ := os.ReadFile(path)
	got := session(t, path, 0)
	if lines := bytes.Count(data, []byte("\n")); lines > 2*Kept || len(got) != Kept || got[Kept-1].Seq != 5*Kept {
		t.Errorf("the file has %d lines, and the journal %d events", lines, len(got))
	}
}

func TestEventsAreKeptWhenTheDiskRefusesThem(t *testing.T) {
	if got := session(t, filepath.Join(t.TempDir(), "missing", "events"), 3); len(got) != 3 {
		t.Errorf("got %+v", got)
	}
}

func TestRefusalsPushOutNoKillAndRepeatsAreDropped(t *testing.T) {
	log, _ := test.NewNullLogger()
	j, err := Open(filepath.Join(t.TempDir(), "events"), log)
	if err != nil {
		t.Fatal(err)
	}
	defer j.Close()
	j.Add(client.Event{Kind: client.EventKill})
	for range 2 * Kept {
		j.AddAbout(client.EventRefused, share.Owner{Kind: share.KindExec, ID: "1"}, "", "no room")
		j.AddAbout(client.EventRefused, share.Owner{Kind: share.KindClaim, ID: "1"}, "", "no room")
	}
	if got := j.After(t.Context(), 0); len(got) != Kept || got[0].Kind != client.EventKill || got[Kept-1].Seq != 2*Kept+2 {
		t.Errorf("%d events are kept, from %+v to %+v", len(got), got[0], got[len(got)-1])
	}
}
