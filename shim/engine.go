package shim

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// This file knows what the engines say of a container.

// pod is a container's place in a Kubernetes pod.
type pod struct {
	name, uid, sandboxID string
	// container is the container's name in the pod.
	container string
	// isSandbox means that the container only holds the pod's namespaces.
	isSandbox bool
}

// podOf gives nil for a container that is in no pod.
func podOf(spec *specs.Spec) *pod {
	const containerd, crio, kubelet = "io.kubernetes.cri.", "io.kubernetes.cri-o.", "io.kubernetes."
	a := spec.Annotations
	if kind := a[containerd+"container-type"]; kind != "" {
		return &pod{
			name: a[containerd+"sandbox-name"], uid: a[containerd+"sandbox-uid"], sandboxID: a[containerd+"sandbox-id"],
			container: a[containerd+"container-name"], isSandbox: kind == "sandbox",
		}
	}
	if kind := a[crio+"ContainerType"]; kind != "" {
		return &pod{
			name: a[kubelet+"pod.name"], uid: a[kubelet+"pod.uid"], sandboxID: a[crio+"SandboxID"],
			container: a[kubelet+"container.name"], isSandbox: kind == "sandbox",
		}
	}
	return nil
}

// IsSandbox reports whether the container only holds a pod's namespaces.
func IsSandbox(spec *specs.Spec) bool {
	p := podOf(spec)
	return p != nil && p.isSandbox
}

// containerName gives the name that the container's user knows it by, or "".
func containerName(spec *specs.Spec, id string) string {
	if p := podOf(spec); p != nil {
		return p.name + "/" + p.container
	}
	if name := spec.Annotations["nerdctl/name"]; name != "" {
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
