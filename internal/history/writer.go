package history

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"github.com/tidwall/gjson"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/retry"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// The history is at most keptFiles of fileSize, which is well over a million records.
	fileSize, keptFiles = 64 << 20, 8
	// maxPending is how many bytes of records may wait for the disk: about 100,000 shares.
	maxPending = 32 << 20
	// Add waits addPatience for the disk, as the room of the share is handed on only afterwards.
	addPatience, flushPatience = 50 * time.Millisecond, 20 * time.Second
	retryEvery                 = time.Second
	// runningName is the file, beside the numbered ones, of the shares that have not ended.
	runningName = "running"
)

// Writer appends to the history. A nil Writer keeps none.
//
// Until a record is synced, it waits in memory and in the spool, a file in the state folder.
// That folder is on a tmpfs, so the spool outlives the daemon whatever the history's disk does.
type Writer struct {
	dir, spool string
	fileSize   int64
	warn       func(error)
	recorded   map[share.ID]bool // lately, by the last daemon; never changes
	wake       chan struct{}
	saved      []byte // what the file runningName holds; belongs to run

	mu        sync.Mutex    // guards the rest, and the spool
	pending   []byte        // lines that are not yet synced
	running   []byte        // what the file runningName should hold
	inherited []byte        // the last daemon's running shares, less those that Add has got since
	tried     chan struct{} // closed when a write that has yet to begin has ended
}

// Open gives a writer that lasts as long as the process. It calls warn when the disk fails it.
func Open(stateDir string, warn func(error)) *Writer {
	w := &Writer{
		dir: layout.HistoryDir(stateDir), spool: filepath.Join(stateDir, "history.spool"), fileSize: fileSize, warn: warn,
		recorded: map[share.ID]bool{}, wake: make(chan struct{}, 1), tried: make(chan struct{}),
	}
	spooled := readTail(w.spool, maxPending)
	all, _ := numbers(w.dir) // the first write reports a folder that cannot be read
	for _, number := range all[max(len(all)-2, 0):] {
		for line := range bytes.Lines(readTail(pathOf(w.dir, number), len(spooled)+4<<20)) {
			w.recorded[idOf(line)] = true
		}
	}
	w.pending = without(spooled, w.recorded)
	for line := range bytes.Lines(w.pending) {
		w.recorded[idOf(line)] = true
	}
	w.running = readTail(filepath.Join(w.dir, runningName), maxPending)
	w.inherited = without(w.running, w.recorded)
	w.saved = w.running
	go w.run()
	return w
}

// readTail gives the whole records in the last size bytes of a file, or none if it cannot be read.
func readTail(path string, size int) (lines []byte) {
	if file, err := os.Open(path); err == nil {
		defer file.Close()
		_, _ = file.Seek(-int64(size), io.SeekEnd) // a shorter file is read whole
		_, _ = readLines(file, gjson.ValidBytes, func(line []byte) { lines = append(lines, line...) })
	}
	return lines
}

func lineOf(r Record) []byte {
	line, _ := json.Marshal(r) // plain data always encodes
	return append(line, '\n')
}

func idOf(line []byte) share.ID {
	return share.ID(gjson.GetBytes(line, "share").Str)
}

func without(lines []byte, ids map[share.ID]bool) (rest []byte) {
	for line := range bytes.Lines(lines) {
		if !ids[idOf(line)] {
			rest = append(rest, line...)
		}
	}
	return rest
}

// Add records a share, unless the last daemon did so just before it ended.
func (w *Writer) Add(r Record) {
	if w == nil || w.recorded[r.Share] {
		return
	}
	w.mu.Lock()
	w.inherited = without(w.inherited, map[share.ID]bool{r.Share: true})
	w.enqueue(lineOf(r))
	w.mu.Unlock()
	w.await(addPatience)
}

// SetRunning saves the records that the running shares would get if the machine lost power now.
// The first call records those that the last daemon saved and this one does not know.
func (w *Writer) SetRunning(records []Record) {
	if w == nil {
		return
	}
	var lines []byte
	known := map[share.ID]bool{}
	for _, r := range records {
		lines, known[r.Share] = append(lines, lineOf(r)...), true
	}
	w.mu.Lock()
	if lost := without(w.inherited, known); len(lost) > 0 {
		w.enqueue(lost)
	}
	w.running, w.inherited = lines, nil
	w.mu.Unlock()
	w.await(0)
}

// Flush waits for a slow disk to take all records. What it does not take, the next daemon finds in the spool.
func (w *Writer) Flush() {
	if w != nil {
		w.await(flushPatience)
	}
}

// enqueue needs w.mu held.
func (w *Writer) enqueue(lines []byte) {
	if len(w.pending)+len(lines) > maxPending {
		w.warn(fmt.Errorf("ended shares are missing from the history, as too many wait for the disk of %s; make room there", w.dir))
		return
	}
	w.pending = append(w.pending, lines...)
	if file, err := os.OpenFile(w.spool, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
		_ = appendLines(file, lines) // they are in memory too
		_ = file.Close()
	}
}

// await starts a write of all that is pending, and waits for its end.
func (w *Writer) await(patience time.Duration) {
	w.mu.Lock()
	tried := w.tried
	w.mu.Unlock()
	retry.Wake(w.wake)
	select {
	case <-tried:
	case <-time.After(patience):
	}
}

func (w *Writer) run() {
	again := time.AfterFunc(0, func() { w.await(0) })
	var failing bool
	for range w.wake {
		w.mu.Lock()
		ended, running, tried := w.pending, w.running, w.tried
		w.tried = make(chan struct{})
		w.mu.Unlock()
		err := w.write(ended, running)
		if err != nil {
			again.Reset(retryEvery)
		}
		if err != nil && !failing {
			w.warn(fmt.Errorf("the history cannot be written, and its records wait until it can: %w", err))
		}
		failing = err != nil
		close(tried)
	}
}

// write saves the ended shares first, so that one which leaves the running ones is always in some file.
func (w *Writer) write(ended, running []byte) error {
	if len(ended) == 0 && bytes.Equal(running, w.saved) {
		return nil
	}
	file, err := w.open()
	if err != nil {
		return err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	if err := errors.Join(appendLines(file, ended), file.Sync(), syncDir(w.dir)); err != nil {
		return errors.Join(err, file.Truncate(size)) // so that the next try repeats no record
	}
	w.mu.Lock()
	w.pending = w.pending[len(ended):]
	if len(w.pending) == 0 {
		_ = os.Remove(w.spool) // or else the next daemon passes over what it finds recorded
	}
	w.mu.Unlock()
	if bytes.Equal(running, w.saved) {
		return nil
	}
	if err := renameio.WriteFile(filepath.Join(w.dir, runningName), running, 0o600, renameio.WithTempDir(w.dir)); err != nil {
		return err
	}
	w.saved = running
	return syncDir(w.dir)
}

// syncDir makes the names of new files outlive a power loss.
func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// appendLines first ends the half line that a crash or a full disk may have left.
func appendLines(file *os.File, lines []byte) error {
	last := []byte("\n")
	if size, _ := file.Seek(0, io.SeekEnd); size > 0 {
		_, _ = file.ReadAt(last, size-1) // the write reports a broken disk
	}
	if last[0] != '\n' {
		lines = append([]byte("\n"), lines...)
	}
	_, err := file.Write(lines)
	return err
}

// open gives the newest file. It starts the next if that one is full.
func (w *Writer) open() (*os.File, error) {
	if err := os.MkdirAll(w.dir, 0o750); err != nil {
		return nil, err
	}
	all, err := numbers(w.dir)
	if err != nil {
		return nil, err
	}
	if len(all) == 0 {
		all = []int{1}
	} else if info, err := os.Stat(pathOf(w.dir, all[len(all)-1])); err == nil && info.Size() >= w.fileSize {
		all = append(all, all[len(all)-1]+1)
	}
	for ; len(all) > keptFiles; all = all[1:] {
		if err := os.Remove(pathOf(w.dir, all[0])); err != nil {
			return nil, err
		}
	}
	// Commands may hold secrets, so the folder is closed to all but the group, where that exists.
	if group, err := user.LookupGroup(layout.Group); err == nil {
		gid, _ := strconv.Atoi(group.Gid)
		_ = os.Chown(w.dir, -1, gid) // a daemon that is not root keeps it to itself
	}
	return os.OpenFile(pathOf(w.dir, all[len(all)-1]), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o644)
}
