package main

import (
	"fmt"
	"os"
)

// run is to the demo what a testing.T is to a test. Only the main goroutine may use it.
type run struct {
	cleanups []func()
	failed   bool
}

func (r *run) Helper()          {}
func (r *run) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }
func (r *run) Failed() bool     { return r.failed }

func (r *run) Logf(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "demo:", fmt.Sprintf(format, args...))
}

func (r *run) Errorf(format string, args ...any) {
	r.failed = true
	r.Logf(format, args...)
}

func (r *run) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	r.end()
}

func (r *run) Skipf(format string, args ...any) { r.Fatalf(format, args...) }

// end cleans up and exits. A clean-up that fails comes back here, and the rest still run.
func (r *run) end() {
	for len(r.cleanups) > 0 {
		last := len(r.cleanups) - 1
		cleanup := r.cleanups[last]
		r.cleanups = r.cleanups[:last]
		cleanup()
	}
	if r.failed {
		os.Exit(1)
	}
	os.Exit(0)
}
