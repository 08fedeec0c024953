package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Podman is Debian's Podman, with the sandbox's /etc/containers. It knows nothing of gpu-shared
// until the test sets that up. A sandbox can have one at a time, so its test must not be parallel.
type Podman struct {
	node   *Node
	images imageStore
}

const podmanConfig = `[containers]
default_ulimits = []
default_sysctls = []
pids_limit = 0 # beside cgroup v1, the v2 hierarchy has no pids controller
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
conmon_path = ["%[1]s/conmon"]
tmp_dir = "%[1]s/tmp"
[engine.runtimes]
runc = ["%[2]s"]
crun = ["%[1]s/crun"]
`

// PodmanPrograms returns a new folder that holds podman, conmon and crun.
func PodmanPrograms(t TB) string {
	t.Helper()
	tool, dir := Tool(t, "podman"), TempDir(t)
	// Podman gives its helpers next to no environment.
	for _, name := range []string{"podman", "conmon", "crun"} {
		WriteFile(t, filepath.Join(dir, name),
			fmt.Sprintf("#!/bin/sh\nLD_LIBRARY_PATH=%s exec %s/usr/bin/%s \"$@\"\n", libraryPath(tool), tool, name), 0o755)
	}
	return dir
}

// Podman furnishes the sandbox with Podman, and puts it on the node's PATH.
func (n *Node) Podman() *Podman {
	t := n.t
	t.Helper()
	NeedSandbox(t)
	dir := PodmanPrograms(t)
	Check(t, os.Symlink(n.StateDir(), "/run/gpu-shared"))
	Check(t, os.RemoveAll("/etc/containers"))
	WriteFile(t, "/etc/containers/containers.conf", fmt.Sprintf(podmanConfig, dir, Tool(t, "runc", "usr/sbin/runc")), 0o644)
	WriteFile(t, "/etc/containers/storage.conf",
		fmt.Sprintf("[storage]\ndriver = \"overlay\"\ngraphroot = \"%[1]s/data\"\nrunroot = \"%[1]s/run\"\n", dir), 0o644)
	WriteFile(t, "/etc/containers/policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`, 0o644)
	n.env = append(n.env, strings.Replace(n.enginePath(), "=", "="+dir+":", 1))

	p := &Podman{node: n}
	t.Cleanup(func() {
		_ = p.Command("rm", "--all", "--force", "--time=0").Run() // one that is on its way out may be gone by now
		// After a container's end, conmon runs a podman of its own, which writes to the storage.
		Await(t, "Podman's helpers to end", func() bool { return len(Running("conmon")) == 0 && len(Running("podman")) == 0 })
		Check(t, os.RemoveAll("/etc/containers"))
		Check(t, os.Remove("/run/gpu-shared"))
	})
	return p
}

// Command returns a command of podman.
func (p *Podman) Command(args ...string) *exec.Cmd {
	return p.node.Command("/usr/bin/env", append([]string{"podman"}, args...)...)
}

// Run is as Engine.Run. The container's Flags choose the runtime or the hooks.
func (p *Podman) Run(c Container) *exec.Cmd {
	p.node.t.Helper()
	return p.Command(append([]string{"run", "--rm", "--interactive", "--network=none"}, p.Args(c)...)...)
}

// Args loads the container's image, and returns what follows `podman run`, but for a network.
func (p *Podman) Args(c Container) []string {
	p.node.t.Helper()
	c = p.node.complete(c)
	p.images.need(p.node.t, c.Image, func(archive string) *exec.Cmd { return p.Command("load", "--input", archive) })
	return slices.Concat([]string{"--pull=never", "--name", c.Name},
		each("--annotation", c.Request.Annotations()), each("--env", c.Env), c.Flags, []string{c.Image.name}, c.Args)
}
