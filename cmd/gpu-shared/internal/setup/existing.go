package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"github.com/tidwall/sjson"

	dockerd "gpu-shared.io/gpu-shared/internal/docker"
	"gpu-shared.io/gpu-shared/internal/text"
)

// This file keeps the containers that were created with our runtime working once we have gone.

// standInsFile lists, as lines of "PROGRAM TARGET", the links that the package's
// last script is to leave in place of our programs.
const standInsFile = "/var/lib/gpu-shared/stand-ins"

// bindsByName is an engine that records a container's runtime by name, and cannot
// start the container if its config has no runtime of that name.
type bindsByName interface {
	// ourContainers names the containers whose record has our runtime.
	ourContainers(ctx context.Context) ([]string, error)
	// keepName gives text with our name in it, for the plain runtime.
	keepName(text []byte) ([]byte, error)
}

// keepStartable gives a config that has lost our settings with what its
// existing containers still need, and a note for the operator if that is anything.
func (e *Engine) keepStartable(ctx context.Context, restored []byte) (kept []byte, note string, err error) {
	engine, ok := e.dialect.(bindsByName)
	if !ok {
		return restored, "", nil
	}
	names, err := engine.ourContainers(ctx)
	if err == nil && len(names) == 0 {
		return restored, "", nil
	}
	who := "these containers were created with it: " + text.Plain(strings.Join(names[:min(len(names), 10)], ", "))
	if err != nil {
		who = fmt.Sprintf("its containers could not be listed (%v)", err)
	} else if len(names) > 10 {
		who += fmt.Sprintf(" and %d more", len(names)-10)
	}
	kept, err = engine.keepName(restored)
	return kept, fmt.Sprintf("the name %s stays, for plain runc, because %s. They still start, but get no share and no GPU from us. "+
		"Once they have been removed or created again, take the name out with `gpu-shared setup --undo` or by hand.", runtimeName, who), err
}

// plainRuntime gives the program that the wrapper hands over to.
func plainRuntime() string {
	runc, _ := exec.LookPath("runc")
	crun, _ := exec.LookPath("crun")
	return cmp.Or(runc, crun, "/usr/bin/runc")
}

// containers reads dockerd's own files, since it may not be running.
func (d *docker) containers() ([]dockerd.Record, error) {
	s, err := d.settings()
	if err != nil {
		return nil, err
	}
	root := cmp.Or(append(d.process.values("data-root"), s.DataRoot, "/var/lib/docker")...)
	// With userns-remap they are one folder further down, in UID.GID.
	records, errPlain := fs.Glob(os.DirFS(root), "containers/*")
	remapped, errRemapped := fs.Glob(os.DirFS(root), "[0-9]*.[0-9]*/containers/*")
	var all []dockerd.Record
	for _, dir := range slices.Concat(records, remapped) {
		// dockerd does not load a container whose record is missing or damaged either.
		if r, err := dockerd.Read(filepath.Join(root, dir)); err == nil {
			all = append(all, r)
		}
	}
	return all, errors.Join(errPlain, errRemapped)
}

func (d *docker) ourContainers(context.Context) ([]string, error) {
	all, err := d.containers()
	var names []string
	for _, c := range all {
		if c.Host.Runtime == runtimeName {
			names = append(names, c.Name)
		}
	}
	slices.Sort(names)
	return names, err
}

func (*docker) keepName(text []byte) ([]byte, error) {
	_, plain, err := parseDocker(text)
	if err == nil {
		plain, err = sjson.SetBytes(plain, dockerRuntime+".path", "runc")
	}
	if err != nil {
		return nil, err
	}
	return indentLike(text, plain)
}

func (d *dropIn) ourContainers(ctx context.Context) ([]string, error) {
	// kubelet creates CRI-O's containers anew for each start.
	if d.Name != "podman" || !d.Installed() || os.Geteuid() != 0 {
		return nil, nil
	}
	ids, err := run(ctx, d.program, "ps", "--all", "--quiet")
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	format := fmt.Sprintf(`--format={{if eq .OCIRuntime %q}}{{.Name}}{{end}}`, runtimeName)
	names, err := run(ctx, d.program, append([]string{"container", "inspect", format}, strings.Fields(string(ids))...)...)
	return strings.Fields(string(names)), err
}

func (d *dropIn) keepName(text []byte) ([]byte, error) {
	doc, err := parseTOML(text)
	if err != nil {
		return nil, err
	}
	doc.set(d.runtimes.and(runtimeName), []any{plainRuntime()})
	return doc.bytes()
}

// ListStandIns is for the removal of the package. An engine runs the program that
// it started a container with until that container ends, to stop it for instance,
// and containerd forgets a container whose shim it cannot find when it restarts.
func ListStandIns(ctx context.Context) error {
	e, err := Open("docker", "")
	if err != nil {
		return err
	}
	var list []byte
	containers, _ := e.dialect.(*docker).containers() // Undo has reported a damaged daemon.json
	if slices.ContainsFunc(containers, func(c dockerd.Record) bool {
		return c.State.Running && (c.Host.Runtime == runtimeName || c.Host.Runtime == nvidiaName)
	}) {
		list = fmt.Appendln(list, e.wrapper(), plainRuntime())
	}
	if slices.ContainsFunc(containers, func(c dockerd.Record) bool { return c.State.Running && c.Host.Runtime == nvidiaName }) {
		list = fmt.Appendln(list, e.nvidiaWrapper(), plainRuntime())
	}
	shim := filepath.Join(e.bin, shimProgram)
	if plain, err := exec.LookPath("containerd-shim-runc-v2"); err == nil && (isRunning(shim) || containerdRecordsUs(ctx)) {
		list = fmt.Appendln(list, shim, plain)
	}
	return write(standInsFile, list)
}

func isRunning(program string) bool {
	all, _ := procfs.AllProcs() // with no /proc, nothing is known to run
	return slices.ContainsFunc(all, func(p procfs.Proc) bool {
		path, _ := p.Executable()
		return strings.TrimSuffix(path, " (deleted)") == program
	})
}

// containerdRecordsUs reports whether ctr or nerdctl has created a container with our runtime.
func containerdRecordsUs(ctx context.Context) bool {
	namespaces, _ := run(ctx, "ctr", "--connect-timeout=2s", "namespaces", "list", "--quiet") // with no containerd, none is known
	return slices.ContainsFunc(strings.Fields(string(namespaces)), func(namespace string) bool {
		ids, _ := run(ctx, "ctr", "--namespace", namespace, "containers", "list", "--quiet", `runtime.name=="io.containerd.gpu-shared.v2"`)
		return len(ids) > 0
	})
}
