// Package shim gives a container its share, by editing its bundle before runc reads it.
package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
	"gpu-shared.io/gpu-shared/limiter/share"
	"gpu-shared.io/gpu-shared/shim/internal/jsonmerge"
)

// Edit books the share that a bundle asks for, and writes it into the bundle's
// config.json. A bundle that asks for none is not touched.
//
// The booking ends with this process, unless the container has been created by
// then. A caller that lives on calls undo if the container is not created.
func Edit(ctx context.Context, bundle, id string) (undo func(), err error) {
	path := filepath.Join(bundle, "config.json")
	original, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	edited, undo, err := editSpec(ctx, original, id, false)
	if err != nil || edited == nil {
		return undo, err
	}
	// The file keeps its mode and owner, since hooks in a user namespace read it.
	if err := replace(path, edited); err != nil {
		undo()
		return nil, fmt.Errorf("saving the container's spec: %w", err)
	}
	return undo, nil
}

// EditSpec is Edit for a hook that is handed the spec itself, and exits before
// the container is created. The booking expires if that never happens.
func EditSpec(ctx context.Context, spec []byte, id string) ([]byte, error) {
	edited, _, err := editSpec(ctx, spec, id, true)
	if err == nil && edited == nil {
		return spec, nil
	}
	return edited, err
}

// editSpec gives a nil spec if there is nothing to change.
func editSpec(ctx context.Context, original []byte, id string, detached bool) (edited []byte, undo func(), err error) {
	var spec specs.Spec
	if err := json.Unmarshal(original, &spec); err != nil {
		return nil, nil, fmt.Errorf("reading the container's spec: %w", err)
	}
	ask, asks, err := askOf(&spec, id)
	if err != nil || !asks {
		return nil, func() {}, err
	}
	ask.Detached = detached
	daemon := client.New(layout.StateDir())
	grant, err := daemon.Grant(ctx, ask)
	if ask.Request.IsZero() && noDefaults(err) {
		return nil, func() {}, nil
	}
	if err != nil {
		return nil, nil, err
	}
	undo = func() { _ = daemon.Release(context.WithoutCancel(ctx), grant.Share.ID) } // or else it expires
	if edited, err = apply(original, &spec, grant); err != nil {
		undo()
		return nil, nil, fmt.Errorf("editing the container's spec: %w", err)
	}
	return edited, undo, nil
}

// noDefaults reports whether a failed grant shows that the node has no defaults.
// A container that asks for a GPU only in NVIDIA's way is then not ours.
func noDefaults(err error) bool {
	if errors.Is(err, client.ErrDown) {
		c, err := config.Load(layout.Config())
		return err == nil && c.Defaults.IsZero()
	}
	return client.CodeOf(err) == client.CodeNoRequest
}

func askOf(spec *specs.Spec, id string) (ask client.Ask, asks bool, err error) {
	if spec.Process == nil || spec.Linux == nil || isSandbox(spec) {
		return ask, false, nil
	}
	if ask.Request, err = share.Parse(spec.Annotations, spec.Process.Env); err != nil {
		return ask, false, err
	}
	visible := visibleDevices(spec)
	ask.Minors = givenMinors(spec)
	if visible != "" {
		ask.Visible, err = share.ParseDevices(visible)
		// NVIDIA also takes names that we don't, such as a partition's. They mean
		// that the container is not ours, unless it has a request.
		if err != nil && ask.Request.IsZero() {
			return ask, false, nil
		}
		if err != nil {
			return ask, false, fmt.Errorf("--gpus or %s: %w", visibleVariable, err)
		}
	}
	if ask.Request.IsZero() && visible == "" && len(ask.Minors) == 0 {
		return ask, false, nil
	}
	ask.Owner = share.Owner{Kind: share.KindContainer, ID: id, Name: containerName(spec, id)}
	return ask, true, nil
}

func apply(original []byte, spec *specs.Spec, grant client.Grant) ([]byte, error) {
	before, err := json.Marshal(spec)
	if err != nil {
		return nil, err
	}
	removeGPUs(spec)
	if err := (&cdi.ContainerEdits{ContainerEdits: &grant.Edits}).Apply(spec); err != nil {
		return nil, err
	}
	after, err := json.Marshal(spec)
	if err != nil {
		return nil, err
	}
	return jsonmerge.Merge(original, before, after)
}

// replace writes a file whole. It does not sync: no bundle is used again after a crash of the machine.
func replace(path string, data []byte) error {
	var old unix.Stat_t
	if err := unix.Stat(path, &old); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), ".config.json")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(data)
	err = errors.Join(err, draft.Chown(int(old.Uid), int(old.Gid)), draft.Chmod(os.FileMode(old.Mode).Perm()), draft.Close())
	if err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}
