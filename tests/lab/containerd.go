package lab

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Containerd is a private containerd that finds our shim.
type Containerd struct {
	// Daemon is the containerd that was started last.
	Daemon *Process

	node           *Node
	tool, bin, dir string
	namespace      string
	images         imageStore
}

const containerdConfig = `version = 2
root = "%[1]s/data"
state = "%[1]s/run"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime", "io.containerd.nri.v1.nri"]
[grpc]
address = "%[1]s/containerd.sock"
[debug]
level = "warn"
`

// Containerd starts version "1.6", "1.7" or "2" of containerd.
func (n *Node) Containerd(version string) *Containerd {
	t := n.t
	t.Helper()
	NeedSandbox(t)
	// Each has its own namespace, as runc's state and the cgroups are named after that.
	c := &Containerd{node: n, tool: Tool(t, "containerd-"+version), dir: TempDir(t), namespace: uniqueName("lab")}
	c.bin = filepath.Join(c.tool, "usr/bin")
	if version == "2" {
		c.bin = filepath.Join(c.tool, "bin")
	}
	WriteFile(t, c.dir+"/config.toml", fmt.Sprintf(containerdConfig, c.dir), 0o644)
	c.Start()
	return c
}

// Start starts containerd again after it has ended.
func (c *Containerd) Start() {
	t := c.node.t
	t.Helper()
	cmd := c.node.Command(filepath.Join(c.bin, "containerd"), "--config", c.dir+"/config.toml")
	cmd.Env = append(cmd.Env, c.node.enginePath(c.tool))
	daemon := Start(t, cmd)
	daemon.awaitReady(func() bool { return listens(c.dir + "/containerd.sock") })
	c.Daemon = daemon
	t.Cleanup(func() {
		if daemon.Exited() {
			return
		}
		for task := range strings.FieldsSeq(Output(t, c.Command("tasks", "list", "--quiet"))) {
			// One that is on its way out may be gone by now.
			_ = c.Command("tasks", "delete", "--force", task).Run()
		}
	})
}

// Command returns a command of ctr.
func (c *Containerd) Command(args ...string) *exec.Cmd {
	return c.node.Command(filepath.Join(c.bin, "ctr"),
		append([]string{"--address", c.dir + "/containerd.sock", "--namespace", c.namespace}, args...)...)
}

// Run implements Engine.
func (c *Containerd) Run(container Container) *exec.Cmd {
	c.node.t.Helper()
	container = c.node.complete(container)
	c.images.need(c.node.t, container.Image, func(archive string) *exec.Cmd { return c.Command("images", "import", archive) })
	// With no CPU weight it also runs where cgroup v2 has no cpu controller.
	args := []string{"run", "--rm", "--runtime", "io.containerd.gpu-shared.v2", "--cpu-shares=0"}
	for inside, source := range container.Mounts {
		args = append(args, "--mount", fmt.Sprintf("type=bind,src=%s,dst=%s,options=rbind:ro", source, inside))
	}
	if container.ReadOnly {
		args = append(args, "--read-only")
	}
	return c.Command(slices.Concat(args, each("--annotation", container.Request.Annotations()), each("--env", container.Env),
		container.Flags, []string{container.Image.name, container.Name}, container.Args)...)
}

// Exec implements Engine.
func (c *Containerd) Exec(name string, args ...string) *exec.Cmd {
	return c.Command(append([]string{"tasks", "exec", "--exec-id", uniqueName("exec"), name}, args...)...)
}
