package shim

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// This file knows what the engines say of a container.

// isSandbox reports whether the container only holds a pod's namespaces.
func isSandbox(spec *specs.Spec) bool {
	return spec.Annotations["io.kubernetes.cri.container-type"] == "sandbox" ||
		spec.Annotations["io.kubernetes.cri-o.ContainerType"] == "sandbox"
}

// containerName gives the name that the container's user knows it by, or "".
func containerName(spec *specs.Spec, id string) string {
	a := spec.Annotations
	if name := a["io.kubernetes.cri.container-name"]; name != "" {
		return a["io.kubernetes.cri.sandbox-name"] + "/" + name
	}
	if name := a["nerdctl/name"]; name != "" {
		return name
	}
	return dockerName(spec, id)
}

// dockerName reads the name from Docker's own record of the container, since
// the spec lacks it. That record lies beside the files that Docker mounts.
func dockerName(spec *specs.Spec, id string) string {
	for _, m := range spec.Mounts {
		if dir := filepath.Dir(m.Source); m.Destination == "/etc/hostname" && filepath.Base(dir) == id {
			var record struct{ Name string }
			if data, err := os.ReadFile(filepath.Join(dir, "config.v2.json")); err == nil && json.Unmarshal(data, &record) == nil {
				return strings.TrimPrefix(record.Name, "/")
			}
		}
	}
	return ""
}
