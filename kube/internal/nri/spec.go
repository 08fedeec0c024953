package nri

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/shim"
)

// memberOf gives as much of a container's spec as the edit looks at.
func memberOf(pod *api.PodSandbox, c *api.Container) shim.Member {
	spec := &specs.Spec{
		Annotations: map[string]string{},
		Process:     &specs.Process{Args: c.GetArgs(), Env: slices.Clone(c.GetEnv())},
		Linux:       &specs.Linux{Resources: c.GetLinux().GetResources().ToOCI()},
		Hooks:       new(specs.Hooks),
	}
	maps.Copy(spec.Annotations, pod.GetAnnotations())
	maps.Copy(spec.Annotations, c.GetAnnotations())
	for _, m := range c.GetMounts() {
		spec.Mounts = append(spec.Mounts, m.ToOCI(nil))
	}
	for _, d := range c.GetLinux().GetDevices() {
		spec.Linux.Devices = append(spec.Linux.Devices, d.ToOCI())
	}
	// NRI cannot take a hook away. Those of NVIDIA's CDI devices run before our check, which undoes what they could.
	for _, h := range c.GetHooks().GetCreateRuntime() {
		spec.Hooks.CreateRuntime = append(spec.Hooks.CreateRuntime, h.ToOCI())
	}
	return shim.Member{
		Spec: spec, Namespace: pod.GetNamespace(), Pod: pod.GetName(), UID: pod.GetUid(), Container: c.GetName(),
		SandboxID: pod.GetId(), SandboxPID: int(pod.GetPid()),
	}
}

// adjustment gives what turns one spec into the other.
func adjustment(before, after *specs.Spec) *api.ContainerAdjustment {
	a := new(api.ContainerAdjustment)
	variable := func(entry string) string { name, _, _ := strings.Cut(entry, "="); return name }
	for _, entry := range differ(before.Process.Env, after.Process.Env, variable, a.RemoveEnv) {
		name, value, _ := strings.Cut(entry, "=")
		a.AddEnv(name, value)
	}
	for _, m := range api.FromOCIMounts(differ(before.Mounts, after.Mounts, func(m specs.Mount) string { return m.Destination }, a.RemoveMount)) {
		a.AddMount(m)
	}
	for _, d := range api.FromOCILinuxDevices(differ(before.Linux.Devices, after.Linux.Devices, func(d specs.LinuxDevice) string { return d.Path }, a.RemoveDevice)) {
		a.AddDevice(d)
	}
	added := *after.Hooks
	added.CreateRuntime = differ(before.Hooks.CreateRuntime, added.CreateRuntime, func(specs.Hook) string { return "" }, func(string) {})
	a.AddHooks(api.FromOCIHooks(&added))
	return a
}

// differ removes the keys that have gone, and gives the items that are new or have changed.
func differ[T any](before, after []T, key func(T) string, remove func(string)) []T {
	for _, old := range before {
		if !slices.ContainsFunc(after, func(item T) bool { return key(item) == key(old) }) {
			remove(key(old))
		}
	}
	return slices.DeleteFunc(slices.Clone(after), func(item T) bool {
		return slices.ContainsFunc(before, func(old T) bool { return reflect.DeepEqual(old, item) })
	})
}
