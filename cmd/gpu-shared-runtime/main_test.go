package main

import (
	"os"
	"path/filepath"
	"testing"
)

func TestStateUnderCrunsRootGoesToCrun(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	for _, name := range []string{"runc", "crun"} {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	for root, want := range map[string]string{"/run/crun": "crun", "/run/runc": "runc", "/run/docker/runtime-runc/moby": "runc", "": "runc"} {
		if got, err := findRuntime(root); filepath.Base(got) != want {
			t.Errorf("the root %q goes to %q (%v), want %s", root, got, err, want)
		}
	}
}
