package setup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/pmezard/go-difflib/difflib"
)

// Options say how to change an engine.
type Options struct {
	// DryRun prints a diff and changes nothing.
	DryRun bool
	// Default makes us the runtime of every container that names none.
	Default bool
	// Restart allows the restart of an engine that cannot read its settings in any other way.
	Restart bool
	// Uninstalling allows a restart only of an engine that could otherwise start no container once we have gone.
	Uninstalling bool
	Out          io.Writer
}

// Add registers us with the engine. If the engine rejects that, its config is put back.
func (e *Engine) Add(ctx context.Context, o Options) error {
	err := e.register(ctx, o)
	if d, ok := e.dialect.(*docker); ok && err == nil {
		return d.allowGPUs(ctx, o)
	}
	return err
}

func (e *Engine) register(ctx context.Context, o Options) error {
	if !e.Installed() {
		return problem("install it, or put it on PATH", "it is not installed")
	}
	path, err := e.dialect.file()
	if errors.Is(err, ErrNoNeed) && !o.Default {
		e.say(o, "nothing to do: %v.", err)
		return nil
	}
	if err != nil {
		return err
	}
	unlock, err := o.lock()
	if err != nil {
		return err
	}
	defer unlock()
	old, err := read(path)
	if err != nil {
		return err
	}
	text, err := e.dialect.add(ctx, old, o.Default)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if o.DryRun {
		return printDiff(o.Out, path, old, text)
	}
	if bytes.Equal(old, text) {
		if err := e.dialect.verify(ctx); err != nil {
			return err
		}
		e.say(o, "%s is up to date.", path)
		return e.load(ctx, o, e.stale())
	}
	return e.change(ctx, o, path, old, text)
}

// change writes a file and makes the engine load it, or restores everything.
func (e *Engine) change(ctx context.Context, o Options, path string, old, text []byte) error {
	recordFile := e.recordFile(path)
	last, err := readRecord(recordFile)
	if err != nil {
		return err
	}
	next := record{Path: path, Config: e.config, After: text}
	if next.Before, err = e.without(old, last); err != nil {
		return err
	}
	oldRecord, errRead := read(recordFile)
	newRecord, errEncode := json.Marshal(next)
	if err := errors.Join(errRead, errEncode); err != nil {
		return err
	}
	if err := write(recordFile, newRecord); err != nil {
		return err
	}

	loading := false
	if err = write(path, text); err == nil {
		err = e.dialect.verify(ctx)
	}
	if errors.Is(err, ErrNotSetUp) {
		err = problem("check its version and imports", "it does not find the runtime that was added to %s", path)
	}
	if err == nil {
		e.say(o, "added the runtime %s to %s.", runtimeName, path)
		loading, err = true, e.load(ctx, o, true)
	}
	if err == nil {
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	if now, _ := read(path); !same(now, old) {
		if failed := write(path, old); failed != nil {
			return fmt.Errorf("%w. Putting %s back failed too: %w; run `gpu-shared setup --undo`", err, path, failed)
		}
	}
	err = errors.Join(fmt.Errorf("%w. %s is as it was", err, path), write(recordFile, oldRecord))
	if loading {
		err = errors.Join(err, e.load(ctx, o, true))
	}
	return err
}

// Undo takes us out of every file that Add has changed. One that nobody has
// changed since gets its old bytes back. Any other loses only what is ours. Our
// runtime's name stays, for plain runc, while containers need it to start.
func (e *Engine) Undo(ctx context.Context, o Options) error {
	unlock, err := o.lock()
	if err != nil {
		return err
	}
	defer unlock()
	var records []record
	for _, file := range e.recordFiles() {
		r, err := readRecord(file)
		if err != nil {
			return err
		}
		if r.Path != "" && (e.config == "" || e.config == r.Config || e.config == r.Path) {
			records = append(records, r)
		}
	}
	if path, err := e.dialect.file(); err == nil && len(records) == 0 {
		records = append(records, record{Path: path}) // it may have been set up by hand
	}
	if c, ok := e.dialect.(interface{ isDefault() bool }); ok && o.Uninstalling && c.isDefault() {
		o.Restart = true
	}

	changed, unlinked := false, false
	for _, r := range records {
		wrote, err := e.undoFile(ctx, o, r)
		if err != nil {
			return err
		}
		changed = changed || wrote
	}
	if d, ok := e.dialect.(*docker); ok {
		unlinked, err = d.disallowGPUs(o)
	}
	if changed {
		return errors.Join(err, e.load(ctx, o, true))
	}
	if e.Installed() && !o.DryRun && !unlinked && err == nil {
		e.say(o, "nothing to undo.")
	}
	return err
}

func (e *Engine) undoFile(ctx context.Context, o Options, r record) (changed bool, err error) {
	text, err := read(r.Path)
	if err != nil {
		return false, err
	}
	restored, err := e.without(text, r)
	kept, note := restored, ""
	if err == nil && !same(text, restored) {
		kept, note, err = e.keepStartable(ctx, restored)
	}
	if err != nil {
		return false, fmt.Errorf("%s: %w", r.Path, err)
	}
	if o.DryRun {
		return false, printDiff(o.Out, r.Path, text, kept)
	}
	if changed = !same(text, kept); changed {
		if err := write(r.Path, kept); err != nil {
			return false, err
		}
		e.say(o, "took the runtime %s out of %s.", runtimeName, r.Path)
	}
	var rest []byte // of the record, for a later undo to finish with
	if note != "" {
		e.say(o, "%s", note)
		r.Before, r.After = restored, kept
		if rest, err = json.Marshal(r); err != nil {
			return changed, err
		}
	}
	return changed, write(e.recordFile(r.Path), rest)
}

// without gives a file's text as it would be had we never changed it.
func (e *Engine) without(text []byte, last record) ([]byte, error) {
	if last.After != nil && bytes.Equal(text, last.After) {
		return last.Before, nil
	}
	if !bytes.Contains(decode(text), []byte(runtimeName)) {
		return text, nil
	}
	return e.dialect.remove(text, last.Before)
}

// load makes a running engine read its files again, or tells the operator how to.
func (e *Engine) load(ctx context.Context, o Options, stale bool) error {
	switch d, reloads := e.dialect.(*docker); {
	case e.process == nil:
	case reloads:
		reloaded, err := d.reload(ctx)
		if reloaded {
			e.say(o, "dockerd has read its config again. No container was stopped.")
		}
		return err
	case !stale:
	case !o.Restart:
		e.say(o, "this takes effect after `systemctl restart %s`.", e.Name)
	default:
		return e.restart(ctx, o)
	}
	return nil
}

func (e *Engine) restart(ctx context.Context, o Options) error {
	if _, err := run(ctx, "systemctl", "restart", e.Name); err != nil {
		return problem("see `journalctl -u "+e.Name+"`", "restarting it: %w", err)
	}
	e.say(o, "restarted.")
	return nil
}

// stale reports whether the engine has been running since before we last changed it.
func (e *Engine) stale() bool {
	return slices.ContainsFunc(e.recordFiles(), func(file string) bool {
		info, err := os.Stat(file)
		return err == nil && e.process.startedBefore(info.ModTime())
	})
}

func (e *Engine) say(o Options, format string, args ...any) {
	fmt.Fprintf(o.Out, "%s: %s\n", e.Name, fmt.Sprintf(format, args...))
}

// same tells a missing file from an empty one.
func same(a, b []byte) bool {
	return bytes.Equal(a, b) && (a == nil) == (b == nil)
}

func printDiff(out io.Writer, path string, old, text []byte) error {
	lines := func(text []byte) []string {
		if len(text) == 0 {
			return nil
		}
		return difflib.SplitLines(string(bytes.TrimSuffix(decode(text), []byte("\n"))))
	}
	return difflib.WriteUnifiedDiff(out, difflib.UnifiedDiff{A: lines(old), B: lines(text), FromFile: path, ToFile: path, Context: 3})
}
