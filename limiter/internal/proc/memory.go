package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
)

// memoryFiles are the names under which a version of cgroups gives a limit, the use, and the part of that which is idle cache.
type memoryFiles struct {
	hierarchy
	limit, usage, cache string
}

var memoryController = sync.OnceValues(func() (memoryFiles, error) {
	if cgroups.IsCgroup2UnifiedMode() {
		return memoryFiles{hierarchy{"", unifiedRoot, "/"}, "memory.max", "memory.current", "inactive_file"}, nil
	}
	mount, root, err := cgroups.FindCgroupMountpointAndRoot("", "memory")
	return memoryFiles{hierarchy{"memory", mount, root}, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"}, err
})

// CgroupMemoryRoom gives how many more bytes a process can take before it reaches the limit of its cgroup or of one above it.
func CgroupMemoryRoom(pid int) (int64, error) {
	files, err := memoryController()
	if cgroups.IsNotFound(err) {
		return math.MaxInt64, nil
	} else if err != nil {
		return 0, err
	}
	dir, err := files.dirOf(pid)
	room := uint64(math.MaxInt64)
	for ; err == nil && len(dir) >= len(files.mount); dir = filepath.Dir(dir) {
		limit, errLimit := fscommon.GetCgroupParamUint(dir, files.limit)
		if errors.Is(errLimit, fs.ErrNotExist) || errLimit == nil && limit > math.MaxInt64/2 {
			continue
		}
		usage, errUsage := fscommon.GetCgroupParamUint(dir, files.usage)
		cache, errCache := fscommon.GetValueByKey(dir, "memory.stat", files.cache)
		room, err = min(room, limit-min(usage-min(cache, usage), limit)), errors.Join(errLimit, errUsage, errCache)
	}
	return int64(room), err
}

// HostMemoryRoom gives the kernel's estimate of the memory that can be had without swapping.
func HostMemoryRoom() (int64, error) {
	info, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, err
	}
	var kib int64
	_, rest, _ := strings.Cut(string(info), "\nMemAvailable:")
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		return 0, fmt.Errorf("/proc/meminfo gives no MemAvailable: %w", err)
	}
	return kib << 10, nil
}
