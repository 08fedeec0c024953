package history

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// add waits until the record is written, however slow the disk.
func add(w *Writer, id string) {
	w.Add(Record{Share: share.ID(id), Name: "a\n\x1b"})
	w.Flush()
}

func read(t *testing.T, stateDir string) (ids []string, damaged int) {
	damaged, err := Read(layout.HistoryDir(stateDir), func(line []byte) {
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
	data, _ := os.ReadFile(pathOf(w.dir, 1))
	for cut := slices.Index(data, '\n') + 1; cut <= len(data); cut += min(17, max(len(data)-cut, 1)) {
		dir := t.TempDir()
		folder := layout.HistoryDir(dir)
		if err := errors.Join(os.Mkdir(folder, 0o700), os.WriteFile(pathOf(folder, 1), data[:cut], 0o644)); err != nil {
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
	files, _ := filepath.Glob(w.dir + "/*")
	if ids, _ := read(t, dir); len(files) != keptFiles || ids[0] == "00" || ids[len(ids)-1] != "59" || !slices.IsSorted(ids) {
		t.Errorf("%d files hold %v", len(files), ids)
	}
}

func TestHintLeavesRoomAndComesOnlyForFarLess(t *testing.T) {
	for peak, want := range map[share.Bytes]string{0: "0", 100: "1Gi", 1024: "2Gi", 2600: "4Gi", 2700: "0", 8000: "0"} {
		if got := Enough(8*share.GiB, peak*share.MiB, 512*share.MiB); got.String() != want {
			t.Errorf("a peak of %dMi gives %v, want %s", peak, got, want)
		}
	}
}

func TestRestartRecordsEachShareOnceWhereverItWasLeft(t *testing.T) {
	dir, fail := t.TempDir(), func(err error) { t.Error(err) }
	w := Open(dir, fail)
	w.SetRunning([]Record{{Share: "written"}, {Share: "spooled"}, {Share: "in-ledger"}, {Share: "running"}, {Share: "lost"}})
	add(w, "written")
	spool := slices.Concat(lineOf(Record{Share: "written"}), lineOf(Record{Share: "spooled"}), []byte(`{"user":"ha`))
	if err := os.WriteFile(w.spool, spool, 0o600); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		w = Open(dir, fail)
		add(w, "in-ledger")
		w.SetRunning([]Record{{Share: "running"}})
		w.Flush()
		if ids, damaged := read(t, dir); fmt.Sprint(ids) != "[written spooled in-ledger lost]" || damaged > 0 {
			t.Errorf("got %v, and %d damaged", ids, damaged)
		}
	}
}

// The daemon of commit 95c7a4e wrote these records.
func TestEarlierHistoryOpensWhole(t *testing.T) {
	var count int
	damaged, err := Read("testdata/v1", func(line []byte) {
		var r Record
		if err := json.Unmarshal(line, &r); err != nil || !bytes.Equal(lineOf(r), line) {
			t.Errorf("%s was read as %s: %v", line, lineOf(r), err)
		}
		if want := r.Seconds * float64(r.GPUs) * float64(r.Cap); r.Booked() != want {
			t.Errorf("%s booked %v, want %v", r.Name, r.Booked(), want)
		}
		checkHead(t, line)
		count++
	})
	if count != 8 || damaged != 0 || err != nil {
		t.Errorf("got %d records, and %d damaged: %v", count, damaged, err)
	}
}

func checkHead(t *testing.T, line []byte) {
	t.Helper()
	head := func(r Record) []any {
		return []any{r.User, r.Seconds, r.WaitSeconds, r.GPUSeconds, r.GPUs, r.Cap, r.Peak, r.ByteSeconds, r.Kills, r.End}
	}
	got, want := Record{Kills: 9}, Record{}
	DecodeHead(line, &got)
	if err := json.Unmarshal(line, &want); err != nil || !reflect.DeepEqual(head(got), head(want)) {
		t.Errorf("%s gives %v, want %v: %v", line, head(got), head(want), err)
	}
}

func TestHeadIsReadAsJSONWouldReadIt(t *testing.T) {
	for _, user := range []string{"alice", "", `a"b\`, "<é>"} {
		for _, number := range []float64{0, 0.07, 1234.56, -1, 1e-9, 10604789649900, 4e19, 1e22} {
			checkHead(t, lineOf(Record{User: user, Seconds: number, GPUs: 2, Cap: share.GiB, ByteSeconds: number, End: Exited}))
			checkHead(t, lineOf(Record{User: user, WaitSeconds: 1, GPUSeconds: number, Peak: 5, Kills: 3, End: "new"}))
		}
	}
	for _, line := range []string{`{}`, `{"end":"killed","user":"bob"}`, `{"user":"bob", "gpus":1}`, `{"user":"bob","new":1,"cap":2,"end":"exited"}`} {
		checkHead(t, []byte(line))
	}
}

func TestSkimPassesOverALineCutAtAnyByte(t *testing.T) {
	var lines []byte
	var cuts int
	for _, command := range []string{"echo ${A}", `echo "}" \"}`} {
		line := lineOf(Record{User: "a}", Command: command})
		for cut := 1; cut < len(line); cut++ {
			lines = append(append(lines, line[:cut]...), '\n')
		}
		cuts += len(line) - 2
	}
	dir, whole := t.TempDir(), 0
	if err := os.WriteFile(pathOf(dir, 1), lines, 0o644); err != nil {
		t.Fatal(err)
	}
	if damaged, err := Skim(dir, func([]byte) { whole++ }); whole != 2 || damaged != cuts || err != nil {
		t.Errorf("got %d whole and %d damaged, want 2 and %d: %v", whole, damaged, cuts, err)
	}
}
