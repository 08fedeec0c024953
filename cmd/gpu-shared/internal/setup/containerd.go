package setup

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"gpu-shared.io/gpu-shared/internal/schedulers"
)

const (
	runcShim       = "io.containerd.runc.v2"
	ourAnnotations = "gpu-shared.io/*"
)

// podAnnotations are ours, and those in which other schedulers hand a share over.
var podAnnotations = append([]string{ourAnnotations}, schedulers.PodAnnotations...)

// criPlugins name the plugin that holds the runtimes, in config versions 1, 2, and 3 and later.
var criPlugins = []string{"cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"}

// Keys in that plugin's table.
var (
	criRuntimes = key{"containerd", "runtimes"}
	criDefault  = key{"containerd", "default_runtime_name"}
	criCDI      = key{"enable_cdi"}
)

var nriValidator = key{"plugins", "io.containerd.nri.v1.nri", "default_validator"}

func criKey(version int) key {
	return key{"plugins", criPlugins[min(max(version, 1), len(criPlugins))-1]}
}

// containerd is the config of containerd's CRI plugin.
type containerd struct {
	*Engine
	path string
}

func newContainerd(e *Engine, config string) *containerd {
	config, e.process = findDaemon("containerd", config, "/etc/containerd/config.toml", "config", "c")
	e.locate("containerd")
	return &containerd{e, config}
}

// containerdHead is the top of a config.
type containerdHead struct {
	Version  int      `toml:"version"`
	Imports  []string `toml:"imports"`
	Disabled []string `toml:"disabled_plugins"`
}

func parseContainerd(text []byte) (d *document, head containerdHead, err error) {
	if d, err = parseTOML(text); err != nil {
		return nil, head, err
	}
	if err := toml.Unmarshal(d.text, &head); err != nil {
		return nil, head, &Problem{err, "correct it"}
	}
	return d, head, nil
}

// criConfig is the CRI plugin's settings, over a config and all that it imports.
type criConfig struct {
	// last is the last file to set any. Before 2.1 it replaces what the others set.
	last     string
	version  int
	settings table
	off      bool
	// foreign is the table of the last file but our own, imports are the patterns of all, and validator is NRI's.
	foreign   any
	imports   []string
	validator table
}

func (c *containerd) cri() (criConfig, error) {
	cri := criConfig{last: c.path, settings: table{}, validator: table{}}
	for files, i := []string{c.path}, 0; i < len(files); i++ {
		text, err := read(files[i])
		if err != nil {
			return cri, err
		}
		d, head, err := parseContainerd(text)
		if err != nil {
			return cri, fmt.Errorf("%s: %w", files[i], err)
		}
		if i == 0 {
			cri.version = head.Version
		}
		if settings := criKey(cmp.Or(head.Version, cri.version)).in(d.tree); settings != nil {
			merge(cri.settings, settings)
			if cri.last = files[i]; filepath.Base(cri.last) != ownImport {
				cri.foreign = settings
			}
		}
		merge(cri.validator, nriValidator.in(d.tree))
		cri.off = cri.off || slices.ContainsFunc(head.Disabled, func(name string) bool { return slices.Contains(criPlugins, name) })
		for _, pattern := range head.Imports {
			if !filepath.IsAbs(pattern) {
				pattern = filepath.Join(filepath.Dir(files[i]), pattern)
			}
			cri.imports = append(cri.imports, pattern)
			matches, _ := filepath.Glob(pattern) // containerd reports a bad pattern
			files = append(files, slices.DeleteFunc(matches, func(path string) bool { return slices.Contains(files, path) })...)
		}
	}
	return cri, nil
}

func (c *containerd) file() (string, error) {
	cri, err := c.cri()
	if err == nil && cri.off {
		err = &Problem{ErrNoNeed, "for Kubernetes, take cri out of disabled_plugins in " + c.path}
	}
	if err == nil && ownedByAnother(cri.last) {
		return cri.ownFile()
	}
	return cri.last, err
}

func (c *containerd) isDefault() bool {
	cri, err := c.cri()
	return err == nil && criDefault.in(cri.settings) == runtimeName
}

// dump gives the CRI plugin's settings as containerd itself reads them, and its own config version.
func (c *containerd) dump(ctx context.Context, args ...string) (settings any, version int, err error) {
	out, err := run(ctx, c.program, args...)
	if err != nil {
		return nil, 0, problem("correct "+c.path, "it does not accept its config: %w", err)
	}
	d, head, err := parseContainerd(out)
	if err != nil {
		return nil, 0, fmt.Errorf("reading what `containerd config` printed: %w", err)
	}
	version = max(head.Version, 2) // 1.x prints a config of version 1 with the names of version 2
	return criKey(version).in(d.tree), version, nil
}

func (c *containerd) add(ctx context.Context, text []byte, asDefault bool) ([]byte, error) {
	cri, err := c.cri()
	if err != nil {
		return nil, err
	}
	d, head, err := parseContainerd(text)
	if err != nil {
		return nil, err
	}
	builtIn, newest, err := c.dump(ctx, "config", "default")
	if err != nil {
		return nil, err
	}
	version := cmp.Or(head.Version, cri.version)
	if path, _ := c.file(); filepath.Base(path) == ownImport {
		asDefault = asDefault || criDefault.in(criKey(version).in(d.tree)) == runtimeName
		version = cmp.Or(cri.version, newest)
		if d, err = c.startOwnFile(ctx, cri, version); err != nil {
			return nil, err
		}
	} else if version == 0 && len(d.tree) == 0 {
		version = newest
		d.set(key{"version"}, int64(version))
	}
	plugin := criKey(version)

	// Before 2.0, a config that names any runtime loses the one that is built in.
	if runtimes, _ := criRuntimes.in(plugin.in(d.tree)).(table); len(runtimes) == 0 && newest <= 2 {
		d.set(plugin.and(criRuntimes...).and("runc", "runtime_type"), runcShim)
	}
	d.set(plugin.and(criRuntimes...).and(runtimeName), handler(cri.settings, filepath.Join(c.bin, shimProgram)))
	// Shares reach pods as CDI devices, which 1.7 has but leaves off.
	if criCDI.in(builtIn) == false || criCDI.in(cri.settings) == false {
		d.set(plugin.and(criCDI...), true)
	}
	if asDefault {
		d.set(plugin.and(criDefault...), runtimeName)
	}
	return d.bytes()
}

// model gives the runtime that ours is to behave like: the default if that is runc's shim, and else runc.
func model(settings any) any {
	name, _ := criDefault.in(settings).(string)
	if runtime := criRuntimes.and(name).in(settings); name != runtimeName && (key{"runtime_type"}).in(runtime) == runcShim {
		return runtime
	}
	return criRuntimes.and("runc").in(settings)
}

var systemdCgroup = key{"options", "SystemdCgroup"}

// handler gives our runtime's table: the one that the operator has, or else a copy of the model.
func handler(settings table, shim string) table {
	ours := table{}
	if merge(ours, criRuntimes.and(runtimeName).in(settings)); len(ours) == 0 {
		merge(ours, model(settings))
		// A config that began as `containerd config default` spells out every empty setting.
		dropEmpty(ours)
	} else if driver := systemdCgroup.in(model(settings)); driver != nil && (driver == true) != (systemdCgroup.in(ours) == true) {
		merge(ours, table{"options": table{"SystemdCgroup": driver}})
	}
	// A runtime_type of our own could have no options.
	ours["runtime_type"], ours["runtime_path"] = runcShim, shim
	for name, wanted := range map[string][]string{"pod_annotations": podAnnotations, "container_annotations": {ourAnnotations}} {
		list, _ := ours[name].([]any)
		for _, pattern := range wanted {
			if !slices.Contains(list, any(pattern)) {
				list = append(slices.Clip(list), pattern)
			}
		}
		ours[name] = list
	}
	return ours
}

func dropEmpty(t table) {
	maps.DeleteFunc(t, func(_ string, value any) bool {
		if inner, ok := value.(table); ok {
			dropEmpty(inner)
		}
		return value == "" || value == false || value == int64(0)
	})
}

func (*containerd) remove(text, original []byte) ([]byte, error) {
	d, err := parseTOML(text)
	if err != nil || bytes.HasPrefix(text, []byte(ownHeader)) {
		return nil, err
	}
	for _, name := range criPlugins {
		plugin := key{"plugins", name}
		if ours := plugin.and(criRuntimes...).and(runtimeName); ours.in(d.tree) != nil {
			d.delete(ours)
			d.restore(plugin.and(criDefault...), runtimeName, original)
			// CDI stays on: whoever has changed the file since may count on it.
		}
	}
	return d.bytes()
}

func (c *containerd) verify(ctx context.Context) error {
	if text, err := read(c.path); text == nil {
		return cmp.Or(err, error(&Problem{ErrNotSetUp, c.rerun()}))
	}
	settings, _, err := c.dump(ctx, "--config", c.path, "config", "dump")
	if err != nil {
		return err
	}
	ours := criRuntimes.and(runtimeName).in(settings)
	if ours == nil {
		return &Problem{ErrNotSetUp, c.rerun()}
	}
	if name, _ := criDefault.in(settings).(string); criRuntimes.and(name).in(settings) == nil {
		return problem("correct default_runtime_name in "+c.path, "its default runtime %q is not among its runtimes", name)
	}
	shim, _ := key{"runtime_path"}.in(ours).(string)
	if _, err := exec.LookPath(shim); err != nil || !strings.HasSuffix(shim, shimProgram) {
		return problem(c.rerun(), "the runtime_path of %s is %q, which is not our shim", runtimeName, shim)
	}
	patterns, _ := key{"pod_annotations"}.in(ours).([]any)
	if !slices.Contains(patterns, any(ourAnnotations)) {
		return problem(c.rerun(), "pod_annotations lacks %q, so pods' requests would not reach the shim", ourAnnotations)
	}
	if like := model(settings); like != nil && (systemdCgroup.in(like) == true) != (systemdCgroup.in(ours) == true) {
		return problem(c.rerun(), "%s differs from the node's own runtime in SystemdCgroup, so its pods would not start", runtimeName)
	}
	return c.checkOwnFile(ctx)
}
