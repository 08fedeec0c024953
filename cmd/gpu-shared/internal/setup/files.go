package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	recordDir   = "/var/lib/gpu-shared/setup"
	maxFileSize = 1 << 20
)

// A record is what a file held before we changed it, and after. It is written
// first, so that a change can always be undone.
type record struct {
	Path string `json:"path"`
	// Config is the file that the operator named, which is Path or imports it.
	Config string `json:"config,omitempty"`
	Before []byte `json:"before"` // nil if there was no file
	After  []byte `json:"after"`
}

func (e *Engine) recordFile(path string) string {
	return filepath.Join(recordDir, e.Name+url.PathEscape(path)+".json")
}

func (e *Engine) recordFiles() []string {
	files, _ := filepath.Glob(filepath.Join(recordDir, e.Name+"%2F*.json")) // the pattern is sound
	return files
}

// readRecord gives the zero record if there is none.
func readRecord(file string) (r record, err error) {
	data, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return r, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	if err != nil {
		return r, problem("run this as root; if that file is damaged, remove it", "reading %s: %w", file, err)
	}
	return r, nil
}

// lock keeps two runs from editing one file.
func (o Options) lock() (unlock func(), err error) {
	if o.DryRun {
		return func() {}, nil
	}
	// An engine's config may hold passwords.
	if err := errors.Join(os.MkdirAll(filepath.Dir(recordDir), 0o755), os.MkdirAll(recordDir, 0o700)); err != nil {
		return nil, &Problem{err, "run this as root"}
	}
	dir, err := os.Open(recordDir)
	if err != nil {
		return nil, &Problem{err, "run this as root"}
	}
	return func() { _ = dir.Close() }, unix.Flock(int(dir.Fd()), unix.LOCK_EX)
}

// read gives nil for a file that does not exist.
func read(path string) ([]byte, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, &Problem{err, "run this as root"}
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(text) > maxFileSize {
		return nil, problem("name the right file with --engine-config", "%s is larger than 1Mi", path)
	}
	return text, err
}

// decode gives a file's text as UTF-8 with no byte order mark.
func decode(text []byte) []byte {
	plain, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), text) // what is cut short then fails to parse
	return plain
}

// write replaces a file whole, or with nil removes it. The file keeps its mode
// and owner, and a link to it stays a link.
func write(path string, text []byte) error {
	if text == nil {
		if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	// Made in its own folder, for that folder's SELinux label.
	draft, err := renameio.NewPendingFile(path,
		renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(0o644), renameio.WithExistingPermissions())
	if err != nil {
		return err
	}
	defer func() { _ = draft.Cleanup() }() // does nothing once the draft is in place
	if old, statErr := os.Stat(path); statErr == nil {
		owner := old.Sys().(*syscall.Stat_t)
		err = draft.Chown(int(owner.Uid), int(owner.Gid))
	}
	if _, writeErr := draft.Write(text); err != nil || writeErr != nil {
		return fmt.Errorf("writing %s: %w", path, errors.Join(err, writeErr))
	}
	return draft.CloseAtomicallyReplace()
}
