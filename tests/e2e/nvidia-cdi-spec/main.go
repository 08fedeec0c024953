// Command nvidia-cdi-spec prints the CDI spec that NVIDIA's toolkit writes for a driver root, with
// the toolkit's own defaults. It is a program so that tests need not load NVML themselves.
//
// Usage: nvidia-cdi-spec DRIVER_ROOT NVIDIA_CDI_HOOK
package main

import (
	"encoding/json"
	"log"
	"os"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	"tags.cncf.io/container-device-interface/specs-go"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: nvidia-cdi-spec DRIVER_ROOT NVIDIA_CDI_HOOK")
	}
	toolkit, err := nvcdi.New(nvcdi.WithMode(nvcdi.ModeNvml),
		nvcdi.WithDriverRoot(os.Args[1]), nvcdi.WithNVIDIACDIHookPath(os.Args[2]))
	if err != nil {
		log.Fatal(err)
	}
	spec, err := toolkit.GetSpec("all")
	if err != nil {
		log.Fatal(err)
	}
	// Like the toolkit, name the oldest version that will do, so that older engines read it.
	raw := spec.Raw()
	if raw.Version, err = specs.MinimumRequiredVersion(raw); err != nil {
		log.Fatal(err)
	}
	if err := json.NewEncoder(os.Stdout).Encode(raw); err != nil {
		log.Fatal(err)
	}
}
