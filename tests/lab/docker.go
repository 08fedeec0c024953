package lab

import (
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Docker is a private dockerd that knows the runtime gpu-shared.
type Docker struct {
	// Daemon is the dockerd that was started last.
	Daemon *Process

	node      *Node
	tool, dir string
	annotates bool
	images    imageStore
}

// Docker starts version "20.10" or "26" of Debian's dockerd, or "ubuntu" for Ubuntu's.
func (n *Node) Docker(version string) *Docker {
	t := n.t
	t.Helper()
	NeedSandbox(t)
	d := &Docker{node: n, tool: Tool(t, "docker-"+version), dir: TempDir(t), annotates: version != "20.10"}
	config := filepath.Join(d.dir, "daemon.json")
	settings := map[string]any{
		"hosts":          []string{d.host()},
		"data-root":      d.dir + "/data",
		"exec-root":      d.dir + "/run",
		"pidfile":        d.dir + "/pid",
		"group":          "root",
		"log-level":      "warn",
		"storage-driver": "overlay2",
		"exec-opts":      []string{"native.cgroupdriver=cgroupfs"},
		"bridge":         "none",
		"iptables":       false,
		"ip6tables":      false,
		"userland-proxy": false,
		"runtimes":       map[string]any{"gpu-shared": map[string]string{"path": n.Program("gpu-shared-runtime")}},
	}
	if d.annotates {
		settings["features"] = map[string]bool{"cdi": true}
		settings["cdi-spec-dirs"] = []string{n.CDIDir()}
	}
	WriteFile(t, config, string(toJSON(t, settings)), 0o644)
	d.Start()
	return d
}

// Start starts dockerd, or starts it again once the last one has ended. It waits for the socket,
// which dockerd answers on only when it has started the containers that have a restart policy.
func (d *Docker) Start() {
	n, t := d.node, d.node.t
	t.Helper()
	// Debian has dockerd in sbin, and Ubuntu in bin.
	cmd := n.Command("/usr/bin/env", "dockerd", "--config-file", filepath.Join(d.dir, "daemon.json"))
	cmd.Env = append(cmd.Env, n.enginePath(d.tool), "LD_LIBRARY_PATH="+filepath.Join(d.tool, "lib/x86_64-linux-gnu"))
	daemon := Start(t, cmd)
	d.Daemon = daemon
	daemon.awaitReady(func() bool { return listens(d.dir + "/docker.sock") })
	t.Cleanup(func() {
		if daemon.Exited() {
			return
		}
		if left := strings.Fields(Output(t, d.Command("ps", "--quiet"))); len(left) > 0 {
			// One that is on its way out may be gone by now.
			_ = d.Command(append([]string{"kill"}, left...)...).Run()
		}
	})
}

func (d *Docker) host() string { return "unix://" + d.dir + "/docker.sock" }

// Command returns a command of the docker client.
func (d *Docker) Command(args ...string) *exec.Cmd {
	return d.node.Command(d.tool+"/usr/bin/docker",
		append([]string{"--config", d.dir + "/client", "--host", d.host()}, args...)...)
}

// Compose returns a command of Docker Compose.
func (d *Docker) Compose(args ...string) *exec.Cmd {
	d.node.t.Helper()
	cmd := d.node.Command(Tool(d.node.t, "docker-compose", "bin/docker-compose"), args...)
	cmd.Env = append(cmd.Env, "DOCKER_HOST="+d.host(), "DOCKER_CONFIG="+d.dir+"/client")
	return cmd
}

// Run implements Engine.
func (d *Docker) Run(c Container) *exec.Cmd {
	d.node.t.Helper()
	return d.Command(append([]string{"run", "--rm", "--interactive"}, d.Args(c)...)...)
}

// Args loads the container's image, and returns what follows `docker run` or `docker create`.
func (d *Docker) Args(c Container) []string {
	d.node.t.Helper()
	c = d.node.complete(c)
	d.images.need(d.node.t, c.Image, func(archive string) *exec.Cmd { return d.Command("load", "--input", archive) })
	args := []string{"--runtime=gpu-shared", "--network=none", "--pull=never", "--name", c.Name}
	if d.annotates {
		args = append(args, each("--annotation", c.Request.Annotations())...)
	} else {
		args = append(args, each("--env", c.Request.Variables())...)
	}
	for inside, source := range c.Mounts {
		args = append(args, "--volume", source+":"+inside+":ro")
	}
	if c.ReadOnly {
		args = append(args, "--read-only")
	}
	return slices.Concat(args, each("--env", c.Env), c.Flags, []string{c.Image.name}, c.Args)
}

// Exec implements Engine.
func (d *Docker) Exec(name string, args ...string) *exec.Cmd {
	return d.Command(append([]string{"exec", "--interactive", name}, args...)...)
}
