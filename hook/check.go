package hook

import (
	"io"

	"gpu-shared.io/gpu-shared/hook/internal/cover"
)

// check runs last at createContainer, in the container's mount namespace but before its root changes.
func check(stdin io.Reader) error {
	state, err := readState(stdin)
	if err != nil {
		return err
	}
	spec, err := readSpec(state.Bundle)
	if err != nil {
		return err
	}
	return cover.Root(spec.Root.Path, spec.Process)
}
