package lab

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// Sizes, in bytes.
const (
	MiB = 1 << 20
	GiB = 1 << 30
)

// Node is a machine with cards, and with a gpu-shared whose config and state are its own.
type Node struct {
	// Daemon is the daemon that was started last.
	Daemon *Process
	// Sim is the simulated driver: its own figures, and its knobs. A real node has none.
	Sim *simgpu.Node

	t            TB
	dir, prefix  string
	env          []string
	defaultImage func() *Image
}

// RealNode returns a node with this machine's own cards, and no daemon yet.
func RealNode(t TB) *Node {
	t.Helper()
	n := &Node{t: t, dir: TempDir(t), prefix: Built(t, ".")}
	// Made on first use, but in a folder that outlives the engines and containers.
	imageDir := TempDir(t)
	n.defaultImage = sync.OnceValue(func() *Image { return bareImage(t, imageDir).withProbe() })
	n.env = append(os.Environ(), "GPU_SHARED_CONFIG="+n.ConfigFile(), "GPU_SHARED_STATE_DIR="+n.StateDir())
	n.Configure("")
	return n
}

// StateDir returns the daemon's folder.
func (n *Node) StateDir() string { return filepath.Join(n.dir, "state") }

// CDIDir returns the folder where the node's engines look for CDI specs.
func (n *Node) CDIDir() string { return filepath.Join(n.dir, "cdi") }

// ConfigFile returns the path of the config.
func (n *Node) ConfigFile() string { return filepath.Join(n.dir, "config.toml") }

// Configure replaces the config, for the programs that start afterwards.
func (n *Node) Configure(text string) {
	n.t.Helper()
	WriteFile(n.t, n.ConfigFile(), text, 0o644)
}

// Install gives the node its own copy of the built bin/ and libexec/, for a test to damage or
// upgrade, and returns the folder that holds the two. Call it before starting anything.
func (n *Node) Install() string {
	n.t.Helper()
	Output(n.t, exec.Command("cp", "--archive", n.prefix+"/bin", n.prefix+"/libexec", n.dir))
	n.prefix = n.dir
	return n.prefix
}

// Program returns the path of one of the node's programs.
func (n *Node) Program(name string) string { return filepath.Join(n.prefix, "bin", name) }

// Command returns a command that runs on the node, outside any share.
func (n *Node) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = slices.Clone(n.env)
	cmd.Dir = "/"
	return cmd
}

// CLI returns a command of gpu-shared.
func (n *Node) CLI(args ...string) *exec.Cmd {
	return n.Command(n.Program("gpu-shared"), args...)
}

// Exec returns a command that runs a program under `gpu-shared exec`; by default, the probe.
func (n *Node) Exec(request Request, program ...string) *exec.Cmd {
	n.t.Helper()
	if program == nil {
		program = []string{Built(n.t, "test/probe")}
	}
	return n.CLI(slices.Concat([]string{"exec"}, request.Flags(), []string{"--"}, program)...)
}

// StartDaemon starts the daemon with those global flags, and waits until it listens.
func (n *Node) StartDaemon(flags ...string) {
	n.t.Helper()
	NeedSandbox(n.t)
	n.Daemon = Start(n.t, n.CLI(append(flags, "daemon")...))
	n.Daemon.awaitReady(func() bool { return listens(filepath.Join(n.StateDir(), "daemon.sock")) })
}

// StopDaemon asks the daemon to end, and checks that it ends well.
func (n *Node) StopDaemon() {
	n.t.Helper()
	if status := n.Daemon.Stop(syscall.SIGTERM); status != 0 {
		n.t.Errorf("the daemon ended with status %d", status)
	}
}

// KillDaemon ends the daemon as a crash would.
func (n *Node) KillDaemon() {
	n.t.Helper()
	n.Daemon.Stop(syscall.SIGKILL)
}

func listens(socket string) bool {
	conn, err := net.Dial("unix", socket)
	return err == nil && conn.Close() == nil
}

// enginePath returns a PATH variable that finds our programs, runc, and the tools' programs first.
func (n *Node) enginePath(tools ...string) string {
	dirs := []string{n.Program("")}
	for _, tool := range append(tools, Tool(n.t, "runc")) {
		dirs = append(dirs, tool+"/usr/sbin", tool+"/usr/bin", tool+"/bin")
	}
	return "PATH=" + strings.Join(dirs, ":") + ":/usr/sbin:/usr/bin:/sbin:/bin"
}

// AsUser makes a command that root starts run as that user, with those further groups.
func AsUser(cmd *exec.Cmd, uid uint32, groups ...uint32) *exec.Cmd {
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid, Groups: groups}}
	return cmd
}
