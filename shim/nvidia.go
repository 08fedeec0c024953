package shim

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/opencontainers/runtime-spec/specs-go"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/devices"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/toolkit"
	"gpu-shared.io/gpu-shared/limiter/client"
)

// This file knows the other ways in which a spec can ask for a GPU, or be given one.

const (
	visibleVariable = "NVIDIA_VISIBLE_DEVICES"
	// listFolder has a mount for each card, where a device plugin lists them as volume mounts.
	listFolder = "/var/run/nvidia-container-devices"
)

var (
	cardNode = regexp.MustCompile(`^/dev/nvidia(\d+)$`)
	// A card, a partition's capability, or the folder of those.
	gpuNode = regexp.MustCompile(`^/dev/nvidia(\d+|-caps(/.*)?)$`)
	// What comes before a card's index or UUID in the name of NVIDIA's CDI device for it.
	cdiKind = regexp.MustCompile(`[\w.-]*nvidia\.com/gpu=`)

	sysDevices = "/sys/dev/char"

	// Hooks that would mount the driver over our library, or add cards. Ours is
	// among them for a bundle that is used a second time.
	gpuHooks = []string{
		"nvidia-container-runtime-hook", "nvidia-container-toolkit", "nvidia-container-cli",
		"nvidia-cdi-hook", "nvidia-ctk", layout.HookProgram,
	}
)

// visibleDevices gives the list of GPUs that Docker's or ctr's --gpus, or the image, asks for.
func visibleDevices(spec *specs.Spec) string {
	list := strings.TrimSpace(toolkit.Variable(spec.Process.Env, visibleVariable))
	for _, hooks := range hookLists(spec) {
		for _, hook := range *hooks {
			for _, arg := range hook.Args {
				if value, ok := strings.CutPrefix(arg, "--device="); ok && isGPUHook(hook) {
					list = value
				}
			}
		}
	}
	var mounted []string
	for _, m := range spec.Mounts {
		if dir, name := filepath.Split(filepath.Clean(m.Destination)); dir == listFolder+"/" {
			mounted = append(mounted, name)
		}
	}
	if len(mounted) > 0 {
		list = strings.Join(mounted, ",")
	}
	if strings.EqualFold(list, "void") || strings.EqualFold(list, "none") {
		return ""
	}
	// NVIDIA skips empty items, and takes "all" anywhere in the list.
	names := strings.FieldsFunc(cdiKind.ReplaceAllString(list, ""), func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	if slices.Contains(names, "all") {
		return "all"
	}
	return strings.Join(names, ",")
}

// replacesToolkit reports whether the container counts on NVIDIA's toolkit for its
// cards, on a node where `gpu-shared setup` has put us in the toolkit's place.
func (c *container) replacesToolkit() bool {
	//nolint:staticcheck // prestart is deprecated, and is where Docker puts NVIDIA's hook
	return c.docker.Host.Runtime == "nvidia" || c.pod == nil && c.spec.Hooks != nil && slices.ContainsFunc(c.spec.Hooks.Prestart, func(hook specs.Hook) bool {
		return toolkit.StandsIn(hook.Path, hook.Env)
	})
}

// hasGPUs reports whether the container would have GPUs without us. Every CUDA image has NVIDIA_VISIBLE_DEVICES=all,
// which by itself gives none. In a pod, a list is from a device plugin, and "all" is how NVIDIA's own agents ask.
func (c *container) hasGPUs(ask client.Ask) bool {
	if len(ask.Minors) > 0 || c.pod != nil {
		return len(ask.Minors) > 0 || devices.Explicit(ask.Visible)
	}
	return c.replacesToolkit() || slices.ContainsFunc(hookLists(c.spec), func(hooks *[]specs.Hook) bool { return slices.ContainsFunc(*hooks, isGPUHook) })
}

// asMounts gives a rootless container its devices, which it may not make.
func asMounts(edits *cdi.ContainerEdits) {
	for _, node := range edits.DeviceNodes {
		edits.Mounts = append(edits.Mounts, &cdi.Mount{
			HostPath: cmp.Or(node.HostPath, node.Path), ContainerPath: node.Path, Type: "bind", Options: []string{"bind", "nosuid", "noexec"},
		})
	}
	edits.DeviceNodes, edits.AdditionalGIDs = nil, nil
}

// GivenMinors gives the cards whose nodes the spec was given, as by a CDI device.
// A privileged container has every node, and has asked for none.
func GivenMinors(spec *specs.Spec) []int {
	if spec.Linux == nil {
		return nil
	}
	if r := spec.Linux.Resources; r != nil && slices.ContainsFunc(r.Devices, func(rule specs.LinuxDeviceCgroup) bool {
		return rule.Allow && (rule.Type == "" || rule.Type == "a")
	}) {
		return nil
	}
	var minors []int
	for _, device := range spec.Linux.Devices {
		if match := cardNode.FindStringSubmatch(device.Path); match != nil {
			if minor, err := strconv.Atoi(match[1]); err == nil {
				minors = append(minors, minor)
			}
		}
	}
	return minors
}

// removeGPUs takes out of a spec whatever would give it a card or a driver that its share does not.
func removeGPUs(spec *specs.Spec, keepMPS bool) {
	spec.Process.Env = unset(spec.Process.Env, visibleVariable)
	for _, hooks := range hookLists(spec) {
		*hooks = slices.DeleteFunc(*hooks, isGPUHook)
	}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool {
		path := filepath.Clean(m.Destination)
		// A client of the host's MPS server would hold its memory under that server's pid.
		return gpuNode.MatchString(path) || filepath.Dir(path) == listFolder || filepath.Base(path) == "nvidia-mps" && !keepMPS || slices.ContainsFunc(layout.Libraries, func(name string) bool {
			return strings.HasPrefix(filepath.Base(path), name)
		})
	})
	spec.Linux.Devices = slices.DeleteFunc(spec.Linux.Devices, func(device specs.LinuxDevice) bool {
		if path := filepath.Clean(device.Path); !gpuNode.MatchString(path) && (filepath.Dir(path) != "/dev/dri" || isOtherVendors(device)) {
			return false
		}
		if r := spec.Linux.Resources; r != nil {
			r.Devices = slices.DeleteFunc(r.Devices, func(rule specs.LinuxDeviceCgroup) bool {
				return rule.Allow && rule.Major != nil && *rule.Major == device.Major && rule.Minor != nil && *rule.Minor == device.Minor
			})
		}
		return true
	})
}

// isOtherVendors reports whether a device is known not to be NVIDIA's, like an Intel GPU that decodes video.
func isOtherVendors(device specs.LinuxDevice) bool {
	dir := fmt.Sprintf("%s/%d:%d", sysDevices, device.Major, device.Minor)
	_, err := os.Stat(dir)
	vendor, _ := os.ReadFile(dir + "/device/vendor") // only a PCI device has one
	return err == nil && strings.TrimSpace(string(vendor)) != "0x10de"
}

func isGPUHook(hook specs.Hook) bool {
	programs := []string{hook.Path}
	// ctr runs NVIDIA's as `containerd oci-hook -- PROGRAM …`.
	if i := slices.Index(hook.Args, "--"); i > 0 && hook.Args[i-1] == "oci-hook" {
		programs = hook.Args[i+1:]
	}
	return len(programs) > 0 && slices.Contains(gpuHooks, filepath.Base(programs[0]))
}

func hookLists(spec *specs.Spec) []*[]specs.Hook {
	h := spec.Hooks
	if h == nil {
		return nil
	}
	//nolint:staticcheck // prestart is deprecated, and is where Docker puts NVIDIA's hook
	return []*[]specs.Hook{&h.Prestart, &h.CreateRuntime, &h.CreateContainer, &h.StartContainer, &h.Poststart, &h.Poststop}
}
