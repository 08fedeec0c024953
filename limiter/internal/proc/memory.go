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

var memoryHierarchy = sync.OnceValue(func() hierarchy { return hierarchyOf("memory") })

// CgroupMemoryRoom gives how many more bytes a process can take before it reaches the limit of its cgroup or of one above it.
func CgroupMemoryRoom(pid int) (int64, error) {
	limitFile, usageFile, idleCacheKey := "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
	if cgroups.IsCgroup2UnifiedMode() {
		limitFile, usageFile, idleCacheKey = "memory.max", "memory.current", "inactive_file"
	}
	h := memoryHierarchy()
	dir, err := h.dirOf(pid)
	if cgroups.IsNotFound(err) {
		return math.MaxInt64, nil
	}
	room := uint64(math.MaxInt64)
	for ; err == nil && len(dir) >= len(h.mount); dir = filepath.Dir(dir) {
		limit, errLimit := fscommon.GetCgroupParamUint(dir, limitFile)
		if errors.Is(errLimit, fs.ErrNotExist) || errLimit == nil && limit > math.MaxInt64/2 {
			continue
		}
		usage, errUsage := fscommon.GetCgroupParamUint(dir, usageFile)
		cache, errCache := fscommon.GetValueByKey(dir, "memory.stat", idleCacheKey)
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
