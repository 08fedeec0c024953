package shim

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
)

// This file knows the variables by which an image tells CUDA what it expects.

const cudaVisibleVariable = "CUDA_VISIBLE_DEVICES"

// renumber gives a CUDA_VISIBLE_DEVICES that lists all of a container's cards, if its own value names
// a card that it lacks. Such a value uses the host's numbering, and would hide some or all of its cards.
func renumber(list string, gpus []share.GPU) (string, bool) {
	names, err := share.ParseDevices(list)
	if err != nil || !devices.Explicit(names) || len(gpus) == 0 {
		return "", false // such as "" and "-1", which hide every card on purpose
	}
	numbers := make([]string, len(gpus))
	for i, g := range gpus {
		numbers[i] = strconv.Itoa(i)
		names = slices.DeleteFunc(names, func(name string) bool { return devices.Matches(name, i, g.UUID) })
	}
	return strings.Join(numbers, ","), len(names) > 0
}

// driverWarnings names what the image expects of the driver, and the node's driver lacks.
func driverWarnings(env []string, grant *client.Grant) []string {
	if len(grant.Edits.Mounts) == 0 {
		return nil // the container gets no driver
	}
	var files []string
	for _, m := range grant.Edits.Mounts {
		files = append(files, m.ContainerPath)
	}
	warnings := toolkit.MissingParts(toolkit.Variable(env, "NVIDIA_DRIVER_CAPABILITIES"), files)
	if message := cudaWarning(env, grant.CUDA); message != "" && !grant.WholeCards {
		warnings = append(warnings, message)
	}
	if !slices.ContainsFunc(grant.Edits.DeviceNodes, func(node *cdi.DeviceNode) bool { return node.Path == "/dev/nvidia-uvm" }) {
		warnings = append(warnings, "the node has no /dev/nvidia-uvm, so CUDA will not start in this container; "+
			"run `nvidia-modprobe -u -c=0` on the node as root, and start the container again")
	}
	if grant.Warning != "" {
		warnings = append(warnings, grant.Warning)
	}
	return warnings
}

// cudaWarning says so if the image needs a newer CUDA than the driver supports. The image's other
// conditions name older drivers on which its own compat libraries work, and a share masks those.
func cudaWarning(env []string, supported string) string {
	required := toolkit.Variable(env, "NVIDIA_REQUIRE_CUDA")
	if disabled, _ := strconv.ParseBool(toolkit.Variable(env, "NVIDIA_DISABLE_REQUIRE")); disabled || required == "" || supported == "" {
		return ""
	}
	match := regexp.MustCompile(`\bcuda>=(\d{1,4}(\.\d{1,4})?)`).FindStringSubmatch(required)
	if match == nil || slices.Compare(version(match[1]), version(supported)) <= 0 {
		return ""
	}
	return fmt.Sprintf("the image needs CUDA %s (NVIDIA_REQUIRE_CUDA), but this node's driver supports only CUDA %s, "+
		"so its programs may fail; upgrade the driver, use an image for CUDA %[2]s, or ask for isolation=none, under which the image's compat driver works", match[1], supported)
}

func version(s string) []int {
	v := make([]int, 2)
	_, _ = fmt.Sscanf(s, "%d.%d", &v[0], &v[1]) // a missing part is 0
	return v
}

func unset(env []string, name string) []string {
	return slices.DeleteFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })
}
