package setup

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/toolkit"
)

// runningDocker gives a dockerd that started a minute ago, with our programs on its PATH.
func runningDocker(t *testing.T) *docker {
	t.Helper()
	e := &Engine{Name: "docker", bin: t.TempDir()}
	e.process = &process{env: []string{"PATH=" + e.bin}, started: time.Now().Add(-time.Minute)}
	d := &docker{Engine: e, path: filepath.Join(e.bin, "daemon.json")}
	e.dialect = d
	put(t, filepath.Join(e.bin, layout.HookProgram), "")
	return d
}

func put(t *testing.T, path, text string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o755)); err != nil {
		t.Fatal(err)
	}
}

func squeezed(text []byte) string { return strings.Join(strings.Fields(string(text)), "") }

func TestNameNVIDIAIsTakenOnlyWhereNobodyHasIt(t *testing.T) {
	for name, c := range map[string]struct {
		text, want string
		toolkit    bool
	}{
		"no toolkit":       {text: `{}`, want: `{"runtimes":{"gpu-shared":{"path":"OURS"},"nvidia":{"path":"LINK"}}}`},
		"a toolkit":        {text: `{}`, want: `{"runtimes":{"gpu-shared":{"path":"OURS"}}}`, toolkit: true},
		"the operator's":   {text: `{"runtimes":{"nvidia":{"path":"x"}}}`, want: `{"runtimes":{"nvidia":{"path":"x"},"gpu-shared":{"path":"OURS"}}}`},
		"an older install": {text: `{"runtimes":{"nvidia":{"path":"/opt/gpu-shared-runtime"}}}`, want: `{"runtimes":{"nvidia":{"path":"LINK"},"gpu-shared":{"path":"OURS"}}}`},
	} {
		d := runningDocker(t)
		if c.toolkit {
			put(t, filepath.Join(d.bin, toolkit.Hook), "")
		}
		got, err := d.add(t.Context(), []byte(c.text), false)
		if err != nil || squeezed(got) != strings.NewReplacer("OURS", d.wrapper(), "LINK", d.nvidiaWrapper()).Replace(c.want) {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}

func TestRemovalLeavesNoDefaultThatIsNotARuntime(t *testing.T) {
	const ours = `{"path":"/usr/bin/gpu-shared-runtime"}`
	for text, want := range map[string]string{
		`{"mtu":1,"default-runtime":"gpu-shared","runtimes":{"gpu-shared":` + ours + `,"nvidia":` + ours + `}}`: `{"mtu":1}`,
		`{"mtu":1,"default-runtime":"nvidia","runtimes":{"gpu-shared":` + ours + `,"nvidia":` + ours + `}}`:     `{"mtu":1}`,
		`{"default-runtime":"nvidia","runtimes":{"gpu-shared":` + ours + `,"nvidia":{"path":"x"}}}`:             `{"default-runtime":"nvidia","runtimes":{"nvidia":{"path":"x"}}}`,
	} {
		if got, err := new(docker).remove([]byte(text), nil); err != nil || squeezed(got) != want {
			t.Errorf("%s became %s, %v", text, got, err)
		}
	}
}

func TestHintsFollowWhatDockerdStillNeedsForGPUs(t *testing.T) {
	d := runningDocker(t)
	check := func(when, fix string) {
		t.Helper()
		if hint := d.Hint(); (hint == nil) != (fix == "") || hint != nil && !strings.Contains(hint.Fix, fix) {
			t.Errorf("%s, the hint is %v, want %q", when, hint, fix)
		}
	}
	check("at first", "gpu-shared setup docker")
	if err := d.allowGPUs(t.Context(), Options{Out: t.Output()}); err != nil {
		t.Fatal(err)
	}
	check("with the link", "systemctl restart docker")
	d.process.started = time.Now()
	check("after a restart", "")
	d.process.env = []string{"PATH=/nowhere"}
	check("with another PATH", "on its PATH")
}

func TestContainersAreFoundInDockersOwnFiles(t *testing.T) {
	d, root := runningDocker(t), t.TempDir()
	put(t, d.path, `{"data-root": "`+root+`"}`)
	for dir, runtime := range map[string]string{"containers/a": "gpu-shared", "containers/b": "runc", "1000.1000/containers/c": "gpu-shared"} {
		put(t, filepath.Join(root, dir, "hostconfig.json"), `{"Runtime": "`+runtime+`"}`)
		put(t, filepath.Join(root, dir, "config.v2.json"), `{"Name": "/`+filepath.Base(dir)+`"}`)
	}
	if names, err := d.ourContainers(t.Context()); err != nil || !slices.Equal(names, []string{"a", "c"}) {
		t.Errorf("got %q, %v", names, err)
	}
}
