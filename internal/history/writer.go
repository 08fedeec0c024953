package history

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"strconv"
	"time"

	"github.com/tidwall/gjson"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/share"
)

const (
	// The history is at most keptFiles of fileSize, which is well over a million records.
	fileSize, keptFiles = 64 << 20, 8
	// patience is how long Add waits for the disk. The room of the share is handed on only afterwards.
	patience = 50 * time.Millisecond
	// backlog is how many records may wait for a slow disk: those of every share on a full node.
	backlog = 1024
)

// Writer appends to the history. A nil Writer keeps none.
type Writer struct {
	dir      string
	fileSize int64
	failed   func(error)
	pending  chan entry
	recent   map[share.ID]bool // never changes
}

type entry struct {
	line    []byte
	written chan struct{}
}

// Open gives a writer that lasts as long as the process. It calls failed for each record that is lost.
func Open(dir string, failed func(error)) *Writer {
	w := &Writer{dir: dir, fileSize: fileSize, failed: failed, pending: make(chan entry, backlog), recent: map[share.ID]bool{}}
	if all, _ := numbers(dir); len(all) > 0 { // the first Add reports a folder that cannot be read
		w.readRecent(pathOf(dir, all[len(all)-1]))
	}
	go w.run()
	return w
}

func (w *Writer) readRecent(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	_, _ = file.Seek(-1<<20, io.SeekEnd) // a shorter file is read whole
	_, _ = readLines(file, func(line []byte) { w.recent[share.ID(gjson.GetBytes(line, "share").Str)] = true })
}

// Add records a share, unless the last daemon did so just before it ended.
func (w *Writer) Add(r Record) {
	if w == nil || w.recent[r.Share] {
		return
	}
	line, _ := json.Marshal(r) // plain data always encodes
	e := entry{append(line, '\n'), make(chan struct{})}
	select {
	case w.pending <- e:
	default:
		w.failed(fmt.Errorf("the disk of %s does not keep up", w.dir))
		return
	}
	select {
	case <-e.written:
	case <-time.After(patience):
	}
}

func (w *Writer) run() {
	for e := range w.pending {
		file, err := w.open()
		if err == nil {
			_, err = file.Write(e.line)
		}
		close(e.written)
		if file != nil {
			if len(w.pending) == 0 {
				err = errors.Join(err, file.Sync())
			}
			err = errors.Join(err, file.Close())
		}
		if err != nil {
			w.failed(err)
		}
	}
}

// open gives the newest file, ready for a line. It starts the next if that one is full.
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
	file, err := os.OpenFile(pathOf(w.dir, all[len(all)-1]), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	// Commands may hold secrets, so the folder is closed to all but the group, where that exists.
	if group, err := user.LookupGroup(layout.Group); err == nil {
		gid, _ := strconv.Atoi(group.Gid)
		_ = os.Chown(w.dir, -1, gid) // a daemon that is not root keeps it to itself
	}
	// A crash or a full disk may have left half a line, which must not spoil the next.
	last := []byte("\n")
	if size, _ := file.Seek(0, io.SeekEnd); size > 0 {
		_, err = file.ReadAt(last, size-1)
	}
	if err == nil && !bytes.Equal(last, []byte("\n")) {
		_, err = file.WriteString("\n")
	}
	return file, err
}
