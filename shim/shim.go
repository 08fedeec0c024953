// Package shim gives a container its share, by editing its bundle before runc reads it.
package shim

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/moby/sys/userns"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/internal/toolkit"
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
	if err != nil || bytes.Equal(edited, original) {
		return undo, err
	}
	// The file keeps its mode and owner, since hooks in a user namespace read it.
	if err := replace(path, edited); err != nil {
		undo()
		err = fmt.Errorf("saving the container's spec: %w", err)
		Refused(ctx, nil, id, err)
		return nil, err
	}
	return undo, nil
}

// EditSpec is Edit for a hook that is handed the spec itself, and exits before
// the container is created. The booking expires if that never happens.
func EditSpec(ctx context.Context, spec []byte, id string) ([]byte, error) {
	edited, _, err := editSpec(ctx, spec, id, true)
	return edited, err
}

// editSpec gives original if there is nothing to change.
func editSpec(ctx context.Context, original []byte, id string, detached bool) (edited []byte, undo func(), err error) {
	var spec specs.Spec
	if err := json.Unmarshal(original, &spec); err != nil {
		return nil, nil, fmt.Errorf("reading the container's spec: %w", err)
	}
	if spec.Process == nil || spec.Linux == nil {
		return original, func() {}, nil
	}
	c := newContainer(&spec, id)
	c.detached = detached
	changed, undo, err := c.edit(ctx)
	if !changed {
		return original, undo, err
	}
	if edited, err = merge(original, &spec); err != nil {
		undo()
		c.refused(ctx, err)
		return nil, nil, fmt.Errorf("editing the container's spec: %w", err)
	}
	return edited, undo, nil
}

// merge gives original with what has changed in spec. It decodes original again, which spares the containers that do not change.
func merge(original []byte, spec *specs.Spec) ([]byte, error) {
	var old specs.Spec
	errOld := json.Unmarshal(original, &old)
	before, errBefore := json.Marshal(&old)
	after, errAfter := json.Marshal(spec)
	if err := errors.Join(errOld, errBefore, errAfter); err != nil {
		return nil, err
	}
	return jsonmerge.Merge(original, before, after)
}

// edit books the container's share, and puts it in the spec.
func (c *container) edit(ctx context.Context) (changed bool, undo func(), err error) {
	defer func() {
		if err != nil {
			c.refused(ctx, err)
		}
	}()
	grant, err := c.book(ctx)
	if err != nil || grant == nil {
		return false, func() {}, err
	}
	spec := c.spec
	for _, message := range driverWarnings(spec.Process.Env, grant) {
		c.warn(ctx, message)
	}
	logrus.Debugf("container %.12q gets share %q of %v: %s", c.id, grant.Share.ID, grant.Share.Owner, grant.Share.Terms())
	undo = func() {
		if grant.Share.ID != "" && grant.Share.Owner.ID == c.id { // a pod's share stays for its other containers
			_ = c.daemon.Release(context.WithoutCancel(ctx), grant.Share.ID) // or else it expires
		}
	}
	defer logEdits(spec)()
	removeGPUs(spec, grant.WholeCards)
	if userns.RunningInUserNS() {
		asMounts(&grant.Edits)
	}
	if list, stale := renumber(toolkit.Variable(spec.Process.Env, cudaVisibleVariable), grant.Share.GPUs); stale {
		spec.Process.Env = append(unset(spec.Process.Env, cudaVisibleVariable), cudaVisibleVariable+"="+list)
	}
	if err := (&cdi.ContainerEdits{ContainerEdits: &grant.Edits}).Apply(spec); err != nil {
		undo()
		return false, func() {}, fmt.Errorf("editing the container's spec: %w", err)
	}
	return true, undo, nil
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

// HasShare reports whether a share's edits are in a spec already, as kubelet puts them there by a CDI device.
func HasShare(spec *specs.Spec) bool {
	return BoundShare(spec) != ""
}

// BoundShare gives the id of the share whose edits were applied to a spec last, or "".
func BoundShare(spec *specs.Spec) string {
	for _, hook := range slices.Backward(cmp.Or(spec.Hooks, new(specs.Hooks)).CreateRuntime) {
		if filepath.Base(hook.Path) == layout.HookProgram && len(hook.Args) == 3 && hook.Args[1] == "bind" {
			return hook.Args[2]
		}
	}
	return ""
}
