package hook

import (
	"errors"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"gpu-shared.io/gpu-shared/hook/internal/mask"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/shim"
)

// check runs last at createContainer, in the container's mount namespace but before its root changes.
//
// It does not take our files' paths from the spec's mounts, where an engine may
// have let a volume replace ours. No tenant can write the spec's hooks.
func check(state specs.State) error {
	spec, errSpec := readSpec(state.Bundle)
	install, errInstall := layout.FindInstall()
	if err := errors.Join(errSpec, errInstall); err != nil {
		return err
	}
	id := shim.BoundShare(spec)
	if id == "" {
		return errors.New("the container's spec has the hook `check` but not the hook `bind`, so it has no share; create the container again")
	}
	host := mask.Host{Libraries: map[string]string{}, Pages: filepath.Join(layout.SharesDir(layout.StateDir()), id)}
	for _, name := range layout.Libraries {
		// Either build holds the cap, so the spec may choose between them.
		host.Libraries[name] = install.Library("container", name, true)
		if !slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return m.Source == host.Libraries[name] }) {
			host.Libraries[name] = install.Library("container", name, false)
		}
	}
	return mask.DriverLibraries(spec, host)
}
