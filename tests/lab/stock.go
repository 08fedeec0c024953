package lab

import (
	"os/exec"
	"path/filepath"
)

// This file is for tests that set an engine up as an operator would.

// UseTools puts the programs of some of tools.txt on the node's PATH, beside ours and runc.
func (n *Node) UseTools(names ...string) {
	n.t.Helper()
	var tools []string
	for _, name := range names {
		tools = append(tools, Tool(n.t, name))
	}
	n.env = append(n.env, n.enginePath(tools...))
}

// WithLibraries lets a command find the libraries that were unpacked with a tool.
func WithLibraries(t TB, tool string, cmd *exec.Cmd) *exec.Cmd {
	t.Helper()
	cmd.Env = append(cmd.Environ(), "LD_LIBRARY_PATH="+libraryPath(Tool(t, tool)))
	return cmd
}

func libraryPath(tool string) string {
	return filepath.Join(tool, debianLib) + ":" + filepath.Join(tool, "lib/x86_64-linux-gnu")
}

// Archive returns a file for an engine to load, and the name that the image then has.
func (i *Image) Archive() (path, name string) {
	i.t.Helper()
	return i.archive(), i.name
}
