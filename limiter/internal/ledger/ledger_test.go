package ledger

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const stored = "testdata/v1/"

// openWith gives a copy of the stored ledger, with more files.
func openWith(t *testing.T, files map[string]string) *Ledger {
	t.Helper()
	l := &Ledger{t.TempDir()}
	if err := os.CopyFS(l.dir, os.DirFS(stored)); err != nil {
		t.Fatal(err)
	}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(l.dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return l
}

func TestVersion1OpensWhole(t *testing.T) {
	l := openWith(t, nil)
	records, torn, err := l.Load()
	made, errMade := LoadNotes[Made](l, "b1")
	if err != nil || errMade != nil || len(records) != 1 || len(made) != 1 || len(torn) != 0 {
		t.Fatalf("got %+v, %+v, %v, %v, %v", records, made, torn, err, errMade)
	}
	for name, record := range map[string]any{"0123456789ab.json": records[0], "GPU-1.6.partition": made[0]} {
		want, _ := os.ReadFile(stored + name)
		if got, _ := json.Marshal(record); string(got) != strings.TrimSpace(string(want)) {
			t.Errorf("%s was read as\n%s", name, got)
		}
	}
}

func TestTornRecordHarmsNoOther(t *testing.T) {
	l := openWith(t, map[string]string{"a.json": `{"version":1,"share":{"id":"a","gp`, "b.json": "", "c.json": `{"version":1,"share":{"id":"c"}}`, ".d.json123": "{"})
	for _, wantTorn := range []int{3, 0} {
		if records, torn, err := l.Load(); err != nil || len(records) != 1 || len(torn) != wantTorn {
			t.Errorf("got %d records and %v (%v); want 1 and %d torn", len(records), torn, err, wantTorn)
		}
	}
	if _, err := os.Stat(filepath.Join(l.dir, "a.json.torn")); err != nil {
		t.Errorf("the torn record was not kept: %v", err)
	}
}

func TestRecordOfALaterReleaseIsLeftAlone(t *testing.T) {
	l := openWith(t, map[string]string{"a.json": `{"version":2,"share":"other"}`})
	if _, _, err := l.Load(); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Errorf("got %v", err)
	}
	if _, err := os.Stat(filepath.Join(l.dir, "a.json")); err != nil {
		t.Error(err)
	}
}

func TestPartitionsOfAnotherBootAreForgotten(t *testing.T) {
	l := openWith(t, nil)
	for _, boot := range []string{"b2", "b1"} {
		if made, err := LoadNotes[Made](l, boot); err != nil || len(made) != 0 {
			t.Errorf("got %+v, %v", made, err)
		}
	}
}
