// Package toolkit knows where gpu-shared stands in for NVIDIA's Container Toolkit.
//
// dockerd accepts --gpus only if it finds the toolkit's hook on its PATH. On a
// node without the toolkit, `gpu-shared setup` links that name to our own hook.
package toolkit

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// Hook is the file name of the toolkit's OCI hook.
const Hook = "nvidia-container-runtime-hook"

// IsOurLink reports whether path is a link by that name to our hook.
func IsOurLink(path string) bool {
	target, err := os.Readlink(path)
	return err == nil && filepath.Base(path) == Hook && filepath.Base(target) == layout.HookProgram
}

// FindHook gives the toolkit's own hook on the PATH in env, or "".
func FindHook(env []string) string {
	for _, dir := range SearchPath(env) {
		path := filepath.Join(dir, Hook)
		if _, err := exec.LookPath(path); err == nil && !IsOurLink(path) {
			return path
		}
	}
	return ""
}

// StandsIn reports whether the hook at path, run with env, is our link with no toolkit behind it.
func StandsIn(path string, env []string) bool {
	return IsOurLink(path) && FindHook(env) == ""
}

// SearchPath gives the absolute folders on the PATH in env.
func SearchPath(env []string) []string {
	var dirs []string
	for _, dir := range filepath.SplitList(Variable(env, "PATH")) {
		if filepath.IsAbs(dir) {
			dirs = append(dirs, filepath.Clean(dir))
		}
	}
	return dirs
}

// Variable gives the last value of a variable in env, which is the one that the toolkit reads.
func Variable(env []string, name string) (last string) {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			last = value
		}
	}
	return last
}
