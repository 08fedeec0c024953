package ledger

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// The first release's daemon wrote these records, one for each kind of owner and one for a
// partition. Only the boot id was replaced.
func TestReleasedLedgerOpensWhole(t *testing.T) {
	const released = "testdata/v1/released"
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS(released)); err != nil {
		t.Fatal(err)
	}
	l, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	records, torn, err := l.Load()
	partitions, errPartitions := LoadNotes[Made](l, "b1")
	if err != nil || errPartitions != nil || len(records) != 6 || len(partitions) != 1 || len(torn) != 0 {
		t.Fatalf("got %+v, %+v, %v, %v, %v", records, partitions, torn, err, errPartitions)
	}
	var read []string
	encode := func(record any) {
		text, _ := json.Marshal(record)
		read = append(read, string(text))
	}
	encode(partitions[0])
	for _, r := range records {
		encode(r)
	}
	files, _ := filepath.Glob(released + "/*")
	for _, file := range files {
		if text, _ := os.ReadFile(file); !slices.Contains(read, strings.TrimSpace(string(text))) {
			t.Errorf("%s is not among what was read:\n%s", file, strings.Join(read, "\n"))
		}
	}
}
