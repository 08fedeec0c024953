package inject

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"gpu-shared.io/gpu-shared/limiter/internal/gpu"
	"gpu-shared.io/gpu-shared/limiter/internal/ledger"
	"gpu-shared.io/gpu-shared/limiter/internal/mig"
)

const (
	minorsFile = "proc/driver/nvidia-caps/mig-minors"
	capsDir    = "/dev/nvidia-caps"
)

// PartitionEdits gives the edits for a container whose share is a partition of a
// card. Hardware enforces it, so the container gets the driver as it is.
func (in *Injector) PartitionEdits(ctx context.Context, r ledger.Record, card *gpu.Card, instance mig.Instance) (cdi.ContainerEdits, error) {
	edits, err := in.sharedDriverEdits(ctx, uuidsOf(r.Share.GPUs))
	if err != nil {
		return edits, err
	}
	// The whole card's graphics nodes are no part of a partition.
	edits.DeviceNodes = slices.DeleteFunc(edits.DeviceNodes, func(n *cdi.DeviceNode) bool { return strings.HasPrefix(n.Path, "/dev/dri/") })
	gi := fmt.Sprintf("gpu%d/gi%d", card.DeviceMinor(), instance.GI)
	for _, capability := range []string{gi + "/access", fmt.Sprintf("%s/ci%d/access", gi, instance.CI)} {
		node, err := in.capabilityNode(capability)
		if err != nil {
			return edits, fmt.Errorf("finding the node of the partition's %s: %w; check that `nvidia-smi -L` lists the partition", capability, err)
		}
		edits.DeviceNodes = append(edits.DeviceNodes, node)
	}
	return in.withHooks(edits, r)
}

// capabilityNode does not use nvcdi, which silently leaves out a node that the
// host lacks. The host may not have made the nodes of a new partition yet.
func (in *Injector) capabilityNode(capability string) (*cdi.DeviceNode, error) {
	table, err := os.ReadFile(filepath.Join(in.Driver.Root, minorsFile))
	if errors.Is(err, fs.ErrNotExist) {
		table, err = os.ReadFile("/" + minorsFile)
	}
	if err != nil {
		return nil, err
	}
	fields := strings.Fields(string(table))
	i := slices.Index(fields, capability)
	if i < 0 || i+1 == len(fields) {
		return nil, fmt.Errorf("it is not in /%s", minorsFile)
	}
	minor, err := strconv.ParseInt(fields[i+1], 10, 32)
	if err != nil {
		return nil, err
	}

	// All capabilities have one major, and that of making partitions has a node by now.
	hostDir := filepath.Join(gpu.DevRoot(in.Driver.Root), capsDir)
	others, err := os.ReadDir(hostDir)
	var stat unix.Stat_t
	if err != nil || len(others) == 0 || unix.Stat(filepath.Join(hostDir, others[0].Name()), &stat) != nil {
		return nil, fmt.Errorf("%s has no nodes", hostDir)
	}
	name := fmt.Sprint("nvidia-cap", minor)
	mode := os.FileMode(0o444)
	return &cdi.DeviceNode{
		Path: filepath.Join(capsDir, name), HostPath: filepath.Join(hostDir, name),
		Type: "c", Major: int64(unix.Major(stat.Rdev)), Minor: minor, FileMode: &mode, Permissions: "rw",
	}, nil
}
