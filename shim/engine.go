package shim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/internal/text"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// This file knows what the engines say of a container.

// The prefixes of their annotations.
const containerd, crio, kubelet = "io.kubernetes.cri.", "io.kubernetes.cri-o.", "io.kubernetes."

// pod is a container's place in a Kubernetes pod.
type pod struct {
	name, namespace, uid, sandboxID string
	// container is the container's name in the pod.
	container string
	// isSandbox means that the container only holds the pod's namespaces.
	isSandbox bool
}

// podOf gives nil for a container that is in no Kubernetes pod.
func podOf(spec *specs.Spec) *pod {
	a := spec.Annotations
	if kind := a[containerd+"container-type"]; kind != "" {
		return &pod{
			name: a[containerd+"sandbox-name"], uid: a[containerd+"sandbox-uid"], sandboxID: a[containerd+"sandbox-id"],
			container: a[containerd+"container-name"], isSandbox: kind == "sandbox", namespace: a[containerd+"sandbox-namespace"],
		}
	}
	// Podman marks the containers of its own pods as CRI-O does, but no kubelet stands behind them.
	podman := a["io.container.manager"] == "libpod" && a[kubelet+"pod.uid"] == ""
	if kind := a[crio+"ContainerType"]; kind != "" && !podman {
		return &pod{
			name: a[kubelet+"pod.name"], uid: a[kubelet+"pod.uid"], sandboxID: a[crio+"SandboxID"],
			container: a[kubelet+"container.name"], isSandbox: kind == "sandbox", namespace: a[kubelet+"pod.namespace"],
		}
	}
	return nil
}

// InPod reports whether a container with those annotations is in a Kubernetes pod.
func InPod(annotations map[string]string) bool {
	return podOf(&specs.Spec{Annotations: annotations}) != nil
}

// IsSandbox reports whether the container only holds the namespaces of a pod, in Kubernetes or in Podman.
func IsSandbox(spec *specs.Spec) bool {
	return cmp.Or(spec.Annotations[containerd+"container-type"], spec.Annotations[crio+"ContainerType"]) == "sandbox"
}

// owner has the name that the container's user knows it by, if the engine tells that.
func (c *container) owner() share.Owner {
	name := cmp.Or(c.spec.Annotations["nerdctl/name"], c.docker.Name)
	if c.pod != nil {
		name = c.pod.name + "/" + c.pod.container
	}
	return share.Owner{Kind: share.KindContainer, ID: c.id, Name: name}
}

// describe adds to an ask what the engine tells of the container, for its quota and the history.
func (c *container) describe(ask *client.Ask) {
	a := c.spec.Annotations
	if c.pod != nil {
		if ask.Namespace, ask.Pod = cmp.Or(c.pod.namespace, "default"), c.pod.name; ask.Owner.Kind == share.KindContainer {
			ask.Container = c.pod.container
		}
	}
	if ask.Owner.Kind == share.KindContainer {
		ask.Command = text.Command(c.spec.Process.Args)
		ask.Image = fmt.Sprintf("%.256s", cmp.Or(c.docker.Config.Image, a[containerd+"image-name"], a[crio+"ImageName"], a["io.containerd.image.name"]))
	}
}

// countAsDocker corrects an ask by what the user wrote. For `--gpus 2` Docker's spec
// names cards 0 and 1, and for named CDI devices it looks the same as for all.
func (c *container) countAsDocker(ask *client.Ask) {
	switch count, named := c.docker.GPUs(); {
	case count > 0:
		ask.Count, ask.Visible, ask.Minors = count, []string{"all"}, nil
	case named && len(ask.Request.Devices) == 0:
		ask.Count = len(ask.Minors)
	}
}

// labelWarning says so if the user wrote a request in Docker's labels.
func labelWarning(labels map[string]string) string {
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		if strings.HasPrefix(name, "gpu-shared.io/") || strings.HasPrefix(name, "GPU_SHARED_") {
			return fmt.Sprintf("the label %.80q has no effect, because Docker does not pass labels to a runtime; "+
				"write the request under `environment`, like GPU_SHARED_MEMORY=4Gi, or under `annotations`", name)
		}
	}
	return ""
}
