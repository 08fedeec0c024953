package lab

import (
	"os/exec"

	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// WithVulkan is an option of NewNode.
func WithVulkan(t TB) func(*simgpu.Config) {
	return func(c *simgpu.Config) { c.Vulkan = Tool(t, "vulkan") }
}

// VulkanProbe gives the command line of tests/vulkan/c/probe.c, on the newer loader.
func VulkanProbe(t TB) []string {
	return []string{Built(t, "test/vulkan-probe"), Tool(t, "vulkan", "lib/libvulkan.so.1")}
}

// Validated puts Khronos's validation layer below ours. It writes to stdout, so a probe's test fails at any complaint.
func Validated(t TB, cmd *exec.Cmd) *exec.Cmd {
	manifests := TempDir(t)
	WriteFile(t, manifests+"/validation.json", `{"file_format_version": "1.2.0", "layer": {"name": "VK_LAYER_KHRONOS_validation", "type": "GLOBAL",
		"api_version": "1.4.341", "implementation_version": "1", "description": "", "library_path": "`+Tool(t, "vulkan", "lib/libVkLayer_khronos_validation.so")+`"}}`, 0o644)
	cmd.Env = append(cmd.Env, "VK_LAYER_PATH="+manifests, "VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation")
	return cmd
}
