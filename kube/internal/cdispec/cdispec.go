// Package cdispec hands a share to the container engine, as a CDI device.
package cdispec

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"tags.cncf.io/container-device-interface/pkg/parser"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
)

const (
	vendor = "gpu-shared.io"
	suffix = ".json"
)

// Devices is the CDI devices of one class, a file to each.
type Devices struct {
	Dir   string
	Class string
}

// Qualified gives the name by which an engine is asked for a device.
func (d Devices) Qualified(name string) string {
	return parser.QualifiedName(vendor, d.Class, name)
}

func (d Devices) prefix() string {
	return vendor + "-" + d.Class + "_"
}

func (d Devices) path(name string) (string, error) {
	return filepath.Join(d.Dir, d.prefix()+name+suffix), parser.ValidateDeviceName(name)
}

// Write makes or replaces a device. An engine never sees half of it. variables names those of the container's that went into the share.
func (d Devices) Write(name string, edits cdi.ContainerEdits, variables []string) error {
	path, err := d.path(name)
	if err != nil {
		return err
	}
	edits.Hooks = slices.Clone(edits.Hooks)
	for i, h := range edits.Hooks {
		if h.HookName == "createRuntime" && filepath.Base(h.Path) == layout.HookProgram {
			edits.Hooks[i] = new(*h)
			edits.Hooks[i].Env = append(slices.Clip(h.Env), layout.ReadVariable+"="+strings.Join(variables, ","))
		}
	}
	spec := cdi.Spec{Kind: vendor + "/" + d.Class, Devices: []cdi.Device{{Name: name, ContainerEdits: edits}}}
	// The oldest version that will do, for the sake of old engines.
	if spec.Version, err = cdi.MinimumRequiredVersion(&spec); err != nil {
		return err
	}
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(d.Dir, 0o755), renameio.WriteFile(path, data, 0o600, renameio.WithTempDir(d.Dir))); err != nil {
		return fmt.Errorf("writing a CDI device: %w", err)
	}
	return nil
}

// Remove takes a device away, if it is there.
func (d Devices) Remove(name string) error {
	path, err := d.path(name)
	if err != nil {
		return err
	}
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// List gives the names of the devices.
func (d Devices) List() ([]string, error) {
	entries, err := os.ReadDir(d.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var names []string
	for _, entry := range entries {
		if name, ours := strings.CutPrefix(entry.Name(), d.prefix()); ours && strings.HasSuffix(name, suffix) {
			names = append(names, strings.TrimSuffix(name, suffix))
		}
	}
	return names, err
}
