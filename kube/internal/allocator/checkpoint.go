package allocator

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"gpu-shared.io/gpu-shared/kube/internal/cdispec"
)

// checkpointFile is kubelet's record of who has which devices. It is written
// before a pod starts, and unlike the PodResources API it has init containers.
const checkpointFile = "kubelet_internal_checkpoint"

// entry is what kubelet allocated to one container, of one resource.
type entry struct {
	podUID, container, resource string
	// units are the device plugin's ids, sorted.
	units []string
	// device is the name of the CDI device that Allocate returned. It is empty
	// if another plugin answered.
	device string
}

func readCheckpoint(pluginDir string, devices cdispec.Devices) ([]entry, error) {
	path := filepath.Join(pluginDir, checkpointFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var file struct {
		Data struct {
			PodDeviceEntries []struct {
				PodUID, ContainerName, ResourceName string
				DeviceIDs                           map[string][]string // by NUMA node
				AllocResp                           []byte
			}
		}
	}
	if err == nil {
		err = json.Unmarshal(data, &file)
	}
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", path, err)
	}
	var entries []entry
	for _, written := range file.Data.PodDeviceEntries {
		e := entry{podUID: written.PodUID, container: written.ContainerName, resource: written.ResourceName}
		for _, ids := range written.DeviceIDs {
			e.units = append(e.units, ids...)
		}
		slices.Sort(e.units)
		var answer api.ContainerAllocateResponse
		if err := proto.Unmarshal(written.AllocResp, &answer); err != nil {
			return nil, fmt.Errorf("reading %s: %w", path, err)
		}
		for _, device := range answer.GetCdiDevices() {
			if name, ours := strings.CutPrefix(device.GetName(), devices.Qualified("")); ours {
				e.device = name
			}
		}
		entries = append(entries, e)
	}
	return entries, nil
}
