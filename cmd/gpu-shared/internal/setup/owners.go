package setup

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// This file keeps our settings out of those of containerd's files that another program writes.

const (
	// ownImport sorts after the GPU Operator's file.
	ownImport = "zz-gpu-shared.toml"
	ownHeader = "# `gpu-shared setup` writes this file anew each time.\n"
)

// ownedByAnother is true of a file that the GPU Operator or a distribution rewrites.
func ownedByAnother(path string) bool {
	text, _ := read(path) // the caller has
	_, errEKS := os.Stat("/usr/bin/nodeadm")
	return filepath.Base(path) == "99-nvidia.toml" || slices.Contains(distributionConfigs, path) ||
		errEKS == nil && path == "/etc/containerd/config.toml" || regexp.MustCompile(`\A(\s*#.*\n)*\s*#.*DO NOT EDIT`).Match(decode(text))
}

// ownFile gives a path that containerd imports after all others.
func (cri criConfig) ownFile() (string, error) {
	for _, pattern := range slices.Backward(cri.imports) {
		path := filepath.Join(filepath.Dir(pattern), ownImport)
		if matches, _ := filepath.Match(pattern, path); matches && !strings.ContainsAny(path, "*?[") {
			return path, nil
		}
	}
	return "", &Problem{
		fmt.Errorf("%w, and cannot be told of it: another program writes %s, which imports no folder", ErrNotSetUp, cri.last),
		"install the chart with nri.enabled=true, which needs no set-up, or add a line like imports = [\"/etc/containerd/conf.d/*.toml\"] to that program's template",
	}
}

// startOwnFile gives that file as it is before our runtime goes in. Before 2.1 it replaces the others' CRI settings, so it repeats them.
func (c *containerd) startOwnFile(ctx context.Context, cri criConfig, version int) (*document, error) {
	out, err := run(ctx, c.program, "--version")
	if err != nil {
		return nil, err
	}
	d := &document{text: []byte(ownHeader), tree: table{}}
	if d.set(key{"version"}, int64(version)); cri.foreign != nil && regexp.MustCompile(` v?(1|2\.0)\.\d`).Match(out) {
		d.set(criKey(version), cri.foreign)
	}
	return d, nil
}

// checkOwnFile finds out whether what that file repeats is out of date.
func (c *containerd) checkOwnFile(ctx context.Context) error {
	path, err := c.file()
	if err != nil || filepath.Base(path) != ownImport {
		return err
	}
	text, err := read(path)
	if err != nil {
		return err
	}
	fresh, err := c.add(ctx, text, false)
	if err == nil && !bytes.Equal(fresh, text) {
		return problem(c.rerun(), "%s is missing, or older than the files that it overrides", path)
	}
	return err
}
