// Package allocation is what the shim and gpu-shared-kubelet agree on. Only the
// latter can see a pod's limits, so the shim asks it before it makes the sandbox
// of a pod that has our annotations.
package allocation

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/unixhttp"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// Route takes a POST for a pod, by its UID. A refusal is any status but 200, with a line of text.
const Route = "/v1/pods/"

// Socket gives the path where gpu-shared-kubelet serves Route.
func Socket(stateDir string) string {
	return filepath.Join(stateDir, "kubelet.sock")
}

// Joint gives the owner of the allocation that the containers in a pod's annotation `containers` share.
func Joint(podUID string) share.Owner {
	return share.Owner{Kind: share.KindAllotment, ID: podUID}
}

// Admit has a pod's annotations checked against its limits, and its Joint share
// booked if it is to have one.
func Admit(ctx context.Context, stateDir, podUID string) error {
	status, reason, err := unixhttp.Do(ctx, time.Minute, Socket(stateDir), "POST", Route+url.PathEscape(podUID), nil)
	if err != nil {
		return fmt.Errorf("gpu-shared-kubelet did not answer (%w); the pod waits for it, so check its DaemonSet", err)
	}
	if status != unixhttp.OK {
		return fmt.Errorf("%.16384s", strings.TrimSpace(string(reason)))
	}
	return nil
}

// AsksForGPU reports whether a request gives a size. One that does not only says how a GPU is to be used, if there is one.
func AsksForGPU(r share.Request) bool {
	return r.Memory != share.Memory{} || r.Compute != 0 || r.Isolation == share.IsolationNone
}

// Missing refuses a request from a container that kubelet gave no GPU, and names the limit to add.
func Missing(c config.Config, r share.Request) error {
	var limits []string
	resources := c.Resources()
	for _, name := range slices.Sorted(maps.Keys(resources)) {
		count := share.Bytes(1)
		if resources[name] == config.OfferMemory {
			count = max((r.Memory.Bytes+share.GiB-1)/share.GiB, 1)
		}
		limits = append(limits, fmt.Sprintf("`%s: %d`", name, int(count)*max(r.GPUs, 1)))
	}
	if limits == nil {
		return errors.New("on this node a pod gets a GPU only from a ResourceClaim, not from gpu-shared's annotations or variables; " +
			"remove them, and claim a device of the class gpu-shared.io")
	}
	return fmt.Errorf("on this node a container gets a GPU only from a resource limit, which gpu-shared's annotations and variables can lower but not replace; "+
		"add %s to the container's resources.limits", strings.Join(limits, " or "))
}
