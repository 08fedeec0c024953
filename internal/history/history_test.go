package history

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/limiter/share"
)

// add waits until the record is written, however slow the disk.
func add(w *Writer, id string) {
	w.Add(Record{Share: share.ID(id), Name: "a\n\x1b"})
	flushed := entry{written: make(chan struct{})}
	w.pending <- flushed
	<-flushed.written
}

func read(t *testing.T, dir string) (ids []string, damaged int) {
	damaged, err := Read(dir, func(line []byte) {
		var r Record
		if err := json.Unmarshal(line, &r); err != nil {
			t.Error(err)
		}
		ids = append(ids, string(r.Share))
	})
	if err != nil {
		t.Fatal(err)
	}
	return ids, damaged
}

func TestCrashAtAnyByteOfAWriteLosesNoOtherRecordAndRepeatsNone(t *testing.T) {
	fail := func(err error) { t.Error(err) }
	whole := t.TempDir()
	w := Open(whole, fail)
	add(w, "first")
	add(w, "second")
	data, _ := os.ReadFile(pathOf(whole, 1))
	for cut := slices.Index(data, '\n') + 1; cut <= len(data); cut += min(17, max(len(data)-cut, 1)) {
		dir := t.TempDir()
		if err := os.WriteFile(pathOf(dir, 1), data[:cut], 0o644); err != nil {
			t.Fatal(err)
		}
		w := Open(dir, fail)
		add(w, "second") // its share is still in the ledger
		add(w, "third")
		if ids, damaged := read(t, dir); fmt.Sprint(ids) != "[first second third]" || damaged > 1 {
			t.Errorf("cut at %d: got %v, and %d damaged", cut, ids, damaged)
		}
	}
}

func TestOldestRecordsGoFirstAndTheSizeIsBounded(t *testing.T) {
	dir := t.TempDir()
	w := Open(dir, func(err error) { t.Error(err) })
	w.fileSize = 500
	for i := range 60 {
		add(w, fmt.Sprintf("%02d", i))
	}
	files, _ := filepath.Glob(dir + "/*")
	if ids, _ := read(t, dir); len(files) != keptFiles || ids[0] == "00" || ids[len(ids)-1] != "59" || !slices.IsSorted(ids) {
		t.Errorf("%d files hold %v", len(files), ids)
	}
}

func TestHintLeavesRoomAndComesOnlyForFarLess(t *testing.T) {
	for peak, want := range map[share.Bytes]string{0: "0", 100: "512Mi", 1024: "1.5Gi", 3000: "4Gi", 3300: "0", 8000: "0"} {
		if got := Enough(8*share.GiB, peak*share.MiB); got.String() != want {
			t.Errorf("a peak of %dMi gives %v, want %s", peak, got, want)
		}
	}
}
