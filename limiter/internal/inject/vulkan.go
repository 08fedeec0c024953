package inject

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/internal/layout"
)

// vulkanLayer gives the layer's path, if it is whole. The loader would pass over a broken one.
func vulkanLayer(install layout.Install) (string, error) {
	file, err := elf.Open(install.VulkanLayer())
	if err != nil {
		return "", fmt.Errorf("the Vulkan layer %s is missing or damaged (%w); install gpu-shared again", install.VulkanLayer(), err)
	}
	return install.VulkanLayer(), file.Close()
}

// writeManifest makes dir a folder for XDG_CONFIG_DIRS, whatever the umask. It leaves a manifest that is there, which a container may have mounted.
func writeManifest(dir, layer string) (string, error) {
	path := filepath.Join(dir, layout.VulkanManifest)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	folder := filepath.Dir(path)
	return path, errors.Join(
		os.MkdirAll(folder, 0o755), os.Chmod(folder, 0o755), os.Chmod(filepath.Dir(folder), 0o755),
		os.WriteFile(path, layout.ManifestOf(layer), 0o644), os.Chmod(path, 0o644),
	)
}

// withVulkan adds the layer to a container's mounts, if those have a driver for Vulkan. dir is the share's folder.
func withVulkan(install layout.Install, mounts []*cdi.Mount, dir string) ([]*cdi.Mount, error) {
	if !slices.ContainsFunc(mounts, func(m *cdi.Mount) bool {
		name := filepath.Base(m.ContainerPath)
		return strings.HasPrefix(name, "libGLX_nvidia.so") || strings.HasPrefix(name, "libEGL_nvidia.so")
	}) {
		return mounts, nil
	}
	layer, err := vulkanLayer(install)
	if err != nil {
		return nil, err
	}
	inside := filepath.Join(layout.TenantDir, layout.VulkanLayer)
	manifest, err := writeManifest(dir, inside)
	return append(mounts, bind(layer, inside, "ro"), bind(manifest, filepath.Join("/etc", layout.VulkanManifest), "ro", "noexec")), err
}

// addVulkan has put place the layer in an exec's folder, and writes its manifest there.
func addVulkan(install layout.Install, dir string, put func(file, path string) error) error {
	layer, err := vulkanLayer(install)
	if err == nil {
		err = put(layer, filepath.Join(dir, layout.VulkanLayer))
	}
	if err == nil {
		_, err = writeManifest(dir, "../../"+layout.VulkanLayer)
	}
	return err
}
