package setup

import (
	"path/filepath"
	"testing"
)

func TestCRIOsRootNamesItsDefaultRuntimeAndStaysOnceSet(t *testing.T) {
	for config, want := range map[string]string{
		"": "/run/crun",
		"[crio.runtime]\ndefault_runtime = 'runc'":                    "/run/runc",
		"[crio.runtime.runtimes.crun]\nruntime_root = '/var/crun'":    "/var/crun",
		"[crio.runtime.runtimes.gpu-shared]\nruntime_root = '/run/x'": "/run/x",
	} {
		d := newCRIO(&Engine{Name: "crio", bin: t.TempDir()}, filepath.Join(t.TempDir(), "99-gpu-shared.conf"))
		d.base = filepath.Join(t.TempDir(), "crio.conf")
		put(t, d.base, config)
		text, err := d.add(t.Context(), nil, false)
		if err != nil {
			t.Fatal(err)
		}
		doc, err := parseTOML(text)
		if err != nil {
			t.Fatal(err)
		}
		if got := d.runtimes.and(runtimeName, "runtime_root").in(doc.tree); got != want {
			t.Errorf("%q gives the root %v, want %s", config, got, want)
		}
	}
}
