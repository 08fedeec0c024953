package lab

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Runc runs bundles with gpu-shared-runtime and no engine. It is the quickest way to a container.
type Runc struct {
	node *Node
	root string
}

// Runc returns the wrapper, with a state folder of its own.
func (n *Node) Runc() *Runc {
	t := n.t
	t.Helper()
	NeedSandbox(t)
	r := &Runc{node: n, root: TempDir(t)}
	t.Cleanup(func() {
		for _, name := range r.Containers() {
			// One that is on its way out may be gone by now.
			_ = r.Plain("delete", "--force", name).Run()
		}
	})
	return r
}

// Command returns a command of gpu-shared-runtime.
func (r *Runc) Command(args ...string) *exec.Cmd {
	return r.command(r.node.Program("gpu-shared-runtime"), args)
}

// Plain returns a command of runc itself.
func (r *Runc) Plain(args ...string) *exec.Cmd {
	return r.command(Tool(r.node.t, "runc", "usr/sbin/runc"), args)
}

func (r *Runc) command(program string, args []string) *exec.Cmd {
	cmd := r.node.Command(program, append([]string{"--root", r.root}, args...)...)
	cmd.Env = append(cmd.Env, r.node.enginePath())
	return cmd
}

// Containers names those that runc knows.
func (r *Runc) Containers() []string {
	r.node.t.Helper()
	entries, err := os.ReadDir(r.root)
	Check(r.node.t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// Run implements Engine.
func (r *Runc) Run(c Container) *exec.Cmd {
	r.node.t.Helper()
	return r.Bundle(c).Run()
}

// Exec implements Engine.
func (r *Runc) Exec(name string, args ...string) *exec.Cmd {
	return r.Command(append([]string{"exec", name}, args...)...)
}

// Enter is Exec, and also returns a function that gives the process's pid outside the container,
// once it has started.
func (r *Runc) Enter(name string, args ...string) (cmd *exec.Cmd, hostPID func() int) {
	t := r.node.t
	file := filepath.Join(r.root, name, uniqueName("pid"))
	return r.Command(append([]string{"exec", "--pid-file", file, name}, args...)...), func() (pid int) {
		t.Helper()
		Await(t, "runc to write a pid", func() bool {
			text, _ := os.ReadFile(file)
			pid, _ = strconv.Atoi(string(text))
			return pid > 0
		})
		return pid
	}
}

// Bundle is a container that has not been created yet.
type Bundle struct {
	Name, Dir string

	runc  *Runc
	flags []string
}

// Bundle lays out a container, on an overlay of its image.
func (r *Runc) Bundle(c Container) *Bundle {
	t := r.node.t
	t.Helper()
	c = r.node.complete(c)
	b := &Bundle{Name: c.Name, Dir: TempDir(t), runc: r, flags: c.Flags}
	for _, dir := range []string{"upper", "work"} {
		Check(t, os.Mkdir(filepath.Join(b.Dir, dir), 0o755))
	}
	Check(t, mount("overlay", b.Dir+"/rootfs", fmt.Sprintf("lowerdir=%s,upperdir=%[2]s/upper,workdir=%[2]s/work", c.Image.Root, b.Dir)))
	WriteFile(t, b.Config(), string(toJSON(t, newSpec(c))), 0o644)
	return b
}

func newSpec(c Container) *specs.Spec {
	capabilities := []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_KILL", "CAP_MKNOD", "CAP_SETGID", "CAP_SETUID"}
	spec := &specs.Spec{
		Version: "1.0.2",
		Root:    &specs.Root{Path: "rootfs", Readonly: c.ReadOnly},
		Process: &specs.Process{
			Args: c.Args, Env: slices.Concat(c.Image.Env, c.Env), Cwd: "/",
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"nosuid", "mode=755"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"newinstance", "ptmxmode=0666"}},
			{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: []string{"ro"}},
		},
		Annotations: map[string]string{},
		Linux: &specs.Linux{
			CgroupsPath: "/runc/" + uniqueName(c.Name+"-"),
			Resources:   &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}}},
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.PIDNamespace},
				{Type: specs.MountNamespace},
				{Type: specs.IPCNamespace},
				{Type: specs.UTSNamespace},
				{Type: specs.NetworkNamespace},
			},
		},
	}
	for _, annotation := range c.Request.Annotations() {
		key, value, _ := strings.Cut(annotation, "=")
		spec.Annotations[key] = value
	}
	for inside, source := range c.Mounts {
		spec.Mounts = append(spec.Mounts, specs.Mount{Destination: inside, Type: "bind", Source: source, Options: []string{"rbind", "ro"}})
	}
	return spec
}

// Config returns the path of the bundle's spec.
func (b *Bundle) Config() string { return filepath.Join(b.Dir, "config.json") }

// Spec returns the spec as it now stands.
func (b *Bundle) Spec() *specs.Spec {
	t := b.runc.node.t
	t.Helper()
	var spec specs.Spec
	Check(t, json.Unmarshal([]byte(ReadFile(t, b.Config())), &spec))
	return &spec
}

// Edit changes the spec.
func (b *Bundle) Edit(edit func(*specs.Spec)) *Bundle {
	t := b.runc.node.t
	t.Helper()
	spec := b.Spec()
	edit(spec)
	WriteFile(t, b.Config(), string(toJSON(t, spec)), 0o644)
	return b
}

// Remove removes the bundle before the test ends.
func (b *Bundle) Remove() {
	b.runc.node.t.Helper()
	Check(b.runc.node.t, removeAll(b.Dir))
}

// Run returns a command that does as Engine.Run.
func (b *Bundle) Run() *exec.Cmd {
	return b.runc.Command(slices.Concat([]string{"run", "--bundle", b.Dir}, b.flags, []string{b.Name})...)
}

// Create creates the container without starting it, as an engine would. Its error holds the
// message. Any goroutine may call it.
func (b *Bundle) Create() error {
	// The container inherits these, so they cannot be pipes that are read to their end.
	log, err := os.Create(filepath.Join(b.Dir, "output"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := b.runc.Command(slices.Concat([]string{"create", "--bundle", b.Dir}, b.flags, []string{b.Name})...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Run(); err != nil {
		message, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%w: %s", err, message)
	}
	return nil
}
