package gpu

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>

// Gives how many devices CUDA shows, up to `most`, or 0 if it fails.
static int cuda_uuids(const char *library, unsigned char (*uuids)[16], int most)
{
	void *cuda = dlopen(library, RTLD_NOW);
	int (*init)(unsigned) = cuda ? dlsym(cuda, "cuInit") : 0;
	int (*get)(int *, int) = cuda ? dlsym(cuda, "cuDeviceGet") : 0;
	int (*get_uuid)(void *, int) = cuda ? dlsym(cuda, "cuDeviceGetUuid") : 0;
	int count = 0, device;

	if (!init || !get || !get_uuid || init(0))
		return 0;
	while (count < most && !get(&device, count) && !get_uuid(uuids[count], device))
		count++;
	return count;
}
*/
import "C"

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DevRoot gives the root of the driver's nodes. The GPU Operator keeps them
// under its driver root; GKE leaves them in /dev.
func DevRoot(driverRoot string) string {
	if _, err := os.Stat(filepath.Join(driverRoot, "dev")); err != nil {
		return "/"
	}
	return driverRoot
}

// Minors gives the N of each /dev/nvidiaN that this process may open, and how many others there
// are. It opens none, since that wakes a card; access(2) asks the device cgroup too.
func Minors(driverRoot string) (allowed []int, denied int) {
	dir := filepath.Join(DevRoot(driverRoot), "dev")
	nodes, _ := os.ReadDir(dir) // WSL has none
	for _, node := range nodes {
		number, isOurs := strings.CutPrefix(node.Name(), "nvidia")
		if minor, err := strconv.Atoi(number); !isOurs || err != nil || minor < 0 {
			continue
		} else if unix.Access(filepath.Join(dir, node.Name()), unix.R_OK|unix.W_OK) == nil {
			allowed = append(allowed, minor)
		} else {
			denied++
		}
	}
	return allowed, denied
}

// VisibleToCUDA gives the UUIDs of the cards that CUDA shows this process. It starts
// CUDA, which cannot be stopped again, so it is for a process of its own.
func VisibleToCUDA(library string) []string {
	var raw [64][16]C.uchar
	uuids := make([]string, C.cuda_uuids(C.CString(library), &raw[0], C.int(len(raw))))
	for i := range uuids {
		uuids[i] = SpellUUID(raw[i][:])
	}
	return uuids
}

// SpellUUID writes CUDA's 16 bytes as NVML does.
func SpellUUID[Byte ~uint8](u []Byte) string {
	return fmt.Sprintf("GPU-%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}
