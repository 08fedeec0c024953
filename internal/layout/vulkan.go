package layout

import "encoding/json"

const (
	// VulkanLayer is the file name of our Vulkan layer.
	VulkanLayer = "libVkLayer_gpu_shared.so"
	// VulkanManifest is where Vulkan's loader looks for the layer, under /etc and each of XDG_CONFIG_DIRS.
	VulkanManifest = "vulkan/implicit_layer.d/gpu-shared.json"
	// DesktopFile exists if the programs of a desktop are to have shares for Vulkan too.
	DesktopFile = HostDir + "/desktop"
)

// ManifestOf gives the text of VulkanManifest. A relative path is from the manifest's folder.
func ManifestOf(layer string) []byte {
	type object = map[string]any
	manifest, _ := json.MarshalIndent(object{ // it is plain data
		"file_format_version": "1.1.2",
		"layer": object{
			"name": "VK_LAYER_GPUSHARED_memory_cap", "type": "GLOBAL", "library_path": layer, "implementation_version": "1",
			"description": "Holds a program to its gpu-shared memory cap",
			// Some loaders pass over a layer that is older than the program.
			"api_version": "1.4.0",
			// The loader requires one. The watchdog still holds the cap of a program that sets it.
			"disable_environment": object{"DISABLE_VK_LAYER_GPUSHARED": "1"},
		},
	}, "", "  ")
	return append(manifest, '\n')
}
