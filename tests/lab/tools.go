// Package lab is the laboratory that gpu-shared is tested in: fetched tools, simulated nodes,
// private container engines and images. See docs/development.md.
package lab

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
)

// TB is what the laboratory needs of a test. The demo brings its own.
type TB interface {
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
}

// Source returns a path in the checkout.
func Source(elem ...string) string {
	_, here, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(here), "..", "..", filepath.Join(elem...))
}

// Built returns the path of something that make has put under build/.
func Built(t TB, path string) string {
	t.Helper()
	if sandboxed() {
		path = filepath.Join(sandboxBuild, path)
	} else {
		path = Source("build", path)
	}
	if _, err := os.Stat(path); err != nil {
		t.Fatalf("%v: run `make test-builds`", err)
	}
	return path
}

// Unavailable skips a test that this machine cannot run. In CI it fails it.
func Unavailable(t TB, why string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s", why)
	}
	t.Skipf("%s", why)
}

// NeedRoot ends a test that is not run by root.
func NeedRoot(t TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Unavailable(t, "this needs root")
	}
}

// Tool returns a path inside one of the tools of tools.txt, which it fetches if need be.
func Tool(t TB, name string, elem ...string) string {
	t.Helper()
	if err := fetch(name); errors.As(err, new(unavailableError)) {
		Unavailable(t, err.Error())
	} else if err != nil {
		t.Fatalf("fetching %s: %v", name, err)
	}
	return Built(t, filepath.Join("tools", name, filepath.Join(elem...)))
}

// unavailableError is fetch's reason why a tool cannot be had on this machine.
type unavailableError string

func (e unavailableError) Error() string { return string(e) }

var fetches sync.Map // of func() error, by tool

func fetch(name string) error {
	const unavailableStatus = 77
	once, _ := fetches.LoadOrStore(name, sync.OnceValue(func() error {
		cmd := outside(Source("tests/lab/fetch"), name)
		out, err := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() == unavailableStatus {
			return unavailableError(bytes.TrimSpace(out))
		}
		if err != nil {
			return errors.Join(err, errors.New(string(out)))
		}
		_, err = os.Stderr.Write(out)
		return err
	}))
	return once.(func() error)()
}
