package lab

import (
	"os/exec"
	"path/filepath"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// NewNode returns a node with simulated cards, such as "t4,a100", and no daemon yet. Unless an
// option says otherwise, NVML's indexes, CUDA's ordinals and the devices' minors all differ.
func NewNode(t TB, models string, options ...func(*simgpu.Config)) *Node {
	t.Helper()
	config := simgpu.Config{Models: models, Shuffled: true, LibDir: Built(t, "simgpu")}
	for _, option := range options {
		option(&config)
	}
	sim, err := simgpu.Start(config)
	Check(t, err)
	t.Cleanup(func() {
		if err := sim.Close(); err != nil {
			t.Errorf("%v", err)
		}
	})
	n := RealNode(t)
	n.Sim = sim
	n.env = append(n.env, sim.Env()...)
	return n
}

// StartNode is NewNode with a running daemon, which needs root.
func StartNode(t TB, models string, options ...func(*simgpu.Config)) *Node {
	t.Helper()
	n := NewNode(t, models, options...)
	n.StartDaemon()
	return n
}

// Driver returns the path of one of the simulated driver's libraries.
func (n *Node) Driver(name string) string { return filepath.Join(n.Sim.LibraryDir(), name) }

// CopyOfDriver returns a libcuda.so.1 that gpu-shared knows nothing of, for a program that is to go around the library.
func (n *Node) CopyOfDriver() string {
	path := filepath.Join(TempDir(n.t), "libcuda.so.1")
	WriteFile(n.t, path, ReadFile(n.t, n.Driver("libcuda.so.1")), 0o755)
	return path
}

// WithDevices makes cmd find the simulated cards in /dev, as it would real ones. For a container in
// a user namespace, runc takes them from there and cannot make its own.
func (n *Node) WithDevices(cmd *exec.Cmd) *exec.Cmd {
	const script = `mount -t overlay -o "lowerdir=$0/dev:/dev" lab /dev && exec "$@"`
	wrapped := n.Command("unshare", append([]string{"--mount", "--propagation=slave", "sh", "-c", script, n.Sim.Root()}, cmd.Args...)...)
	wrapped.Env = cmd.Env
	return wrapped
}
