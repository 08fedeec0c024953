package setup

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
)

// dropIn is a file of our own, among those that Podman or CRI-O lays over its config.
type dropIn struct {
	*Engine
	path string
	// base is the config that the folder's files are laid over.
	base string
	// runtimes is the table of runtimes, and chosen the name of the default one.
	runtimes, chosen key
	// entry gives our runtime, from the settings in all the files.
	entry func(settings table) any
	// wrapperIn gives the program that such an entry names.
	wrapperIn func(entry any) any
	// probe is the arguments with which the engine loads its config, and exits.
	probe []string
}

func newPodman(e *Engine, path string) *dropIn {
	e.locate("podman")
	return &dropIn{
		Engine: e, path: cmp.Or(path, "/etc/containers/containers.conf.d/99-gpu-shared.conf"), base: "/etc/containers/containers.conf",
		runtimes: key{"engine", "runtimes"}, chosen: key{"engine", "runtime"},
		entry: func(table) any { return []any{e.wrapper()} },
		wrapperIn: func(entry any) any {
			if paths, _ := entry.([]any); len(paths) > 0 {
				return paths[0]
			}
			return nil
		},
		probe: []string{"--runtime", runtimeName, "version"},
	}
}

func newCRIO(e *Engine, path string) *dropIn {
	var dir string
	if path != "" {
		dir = filepath.Dir(path)
	}
	dir, e.process = findDaemon("crio", dir, "/etc/crio/crio.conf.d", "config-dir", "d")
	e.locate("crio")
	d := &dropIn{
		Engine: e, path: cmp.Or(path, filepath.Join(dir, "99-gpu-shared.conf")), base: "/etc/crio/crio.conf",
		runtimes: key{"crio", "runtime", "runtimes"}, chosen: key{"crio", "runtime", "default_runtime"},
		wrapperIn: key{"runtime_path"}.in,
		probe:     []string{"--config-dir", dir, "config"},
	}
	d.entry = func(settings table) any {
		// CRI-O's own packages keep conmon off PATH, and name it in each runtime.
		ours, name := table{}, d.chosen.in(settings)
		for _, like := range []any{"runc", "crun", name} {
			merge(ours, d.runtimes.and(fmt.Sprint(like)).in(settings))
		}
		maps.DeleteFunc(ours, func(name string, _ any) bool { return !strings.HasPrefix(name, "monitor_") })
		// The root tells the wrapper which runtime to hand over to. One that containers may be using stays.
		like := "crun"
		if name == "runc" {
			like = "runc"
		}
		ours["runtime_path"], ours["runtime_root"] = e.wrapper(), cmp.Or(
			d.runtimes.and(runtimeName, "runtime_root").in(settings), d.runtimes.and(like, "runtime_root").in(settings), any("/run/"+like),
		)
		return ours
	}
	return d
}

func (d *dropIn) file() (string, error) {
	return d.path, nil
}

// settings gives what the engine's files come to, and the last file to choose the default runtime.
func (d *dropIn) settings() (all table, chooser string, err error) {
	files := []string{d.base}
	entries, _ := os.ReadDir(filepath.Dir(d.path)) // there may be no folder yet
	for _, entry := range entries {
		// CRI-O reads every file there.
		if !entry.IsDir() && (d.Name == "crio" || strings.HasSuffix(entry.Name(), ".conf")) {
			files = append(files, filepath.Join(filepath.Dir(d.path), entry.Name()))
		}
	}
	all = table{}
	for _, file := range files {
		text, err := read(file)
		if err != nil {
			return nil, "", err
		}
		doc, err := parseTOML(text)
		if err != nil {
			return nil, "", fmt.Errorf("%s: %w", file, err)
		}
		if merge(all, doc.tree); d.chosen.in(doc.tree) != nil {
			chooser = file
		}
	}
	return all, chooser, nil
}

func (d *dropIn) isDefault() bool {
	settings, _, err := d.settings()
	return err == nil && d.chosen.in(settings) == runtimeName
}

func (d *dropIn) add(_ context.Context, text []byte, asDefault bool) ([]byte, error) {
	settings, chooser, err := d.settings()
	if err != nil {
		return nil, err
	}
	doc, err := parseTOML(text)
	if err != nil {
		return nil, err
	}
	if asDefault {
		if chooser != d.base && chooser > d.path && d.chosen.in(settings) != runtimeName {
			return nil, problem("take the setting out of that file", "%s is read later, and chooses another default runtime", chooser)
		}
		doc.set(d.chosen, runtimeName)
	}
	doc.set(d.runtimes.and(runtimeName), d.entry(settings))
	return doc.bytes()
}

func (d *dropIn) remove(text, original []byte) ([]byte, error) {
	doc, err := parseTOML(text)
	if err != nil {
		return nil, err
	}
	doc.delete(d.runtimes.and(runtimeName))
	if doc.restore(d.chosen, runtimeName, original); len(pruned(doc.tree)) == 0 && original == nil {
		return nil, nil
	}
	return doc.bytes()
}

func (d *dropIn) verify(ctx context.Context) error {
	settings, _, err := d.settings()
	if err != nil {
		return err
	}
	wrapper, ok := d.wrapperIn(d.runtimes.and(runtimeName).in(settings)).(string)
	if !ok {
		return &Problem{ErrNotSetUp, d.rerun()}
	}
	if err := d.checkWrapper(ctx, wrapper); err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return nil // a user's Podman would set up that user's storage
	}
	if _, err := run(ctx, d.program, d.probe...); err != nil {
		return problem("correct its config", "it does not accept its config: %w", err)
	}
	return nil
}
