package shim

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// logEdits gives a function that logs how the spec has changed since this call. That
// function also passes the debug level on to our hooks, which inherit no environment.
func logEdits(spec *specs.Spec) (done func()) {
	if !logrus.IsLevelEnabled(logrus.DebugLevel) {
		return func() {}
	}
	before := describe(spec)
	return func() {
		after := describe(spec)
		for _, part := range before {
			if !slices.Contains(after, part) {
				logrus.Debug("spec: removed ", part)
			}
		}
		for _, part := range after {
			if !slices.Contains(before, part) {
				logrus.Debug("spec: added ", part)
			}
		}
		for _, hooks := range hookLists(spec) {
			for i, hook := range *hooks {
				if filepath.Base(hook.Path) == layout.HookProgram {
					(*hooks)[i].Env = append((*hooks)[i].Env, layout.LogLevelVariable+"=debug")
				}
			}
		}
	}
}

// describe lists the parts of a spec that we edit.
func describe(spec *specs.Spec) (parts []string) {
	add := func(format string, args ...any) { parts = append(parts, fmt.Sprintf(format, args...)) }
	for _, entry := range spec.Process.Env {
		add("variable %q", entry)
	}
	for _, gid := range spec.Process.User.AdditionalGids {
		add("group %d", gid)
	}
	for _, m := range spec.Mounts {
		add("mount %q from %q (%s)", m.Destination, m.Source, strings.Join(m.Options, ","))
	}
	for _, device := range spec.Linux.Devices {
		add("device %q (%d:%d)", device.Path, device.Major, device.Minor)
	}
	if r := spec.Linux.Resources; r != nil {
		for _, rule := range r.Devices {
			if rule.Allow && rule.Major != nil && rule.Minor != nil {
				add("cgroup rule to allow device %d:%d", *rule.Major, *rule.Minor)
			}
		}
	}
	for _, hooks := range hookLists(spec) {
		for _, hook := range *hooks {
			add("hook %q %q", hook.Path, hook.Args)
		}
	}
	return parts
}
