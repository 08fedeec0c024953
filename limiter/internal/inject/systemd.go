package inject

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"
)

// NameForSystemd gives each device that lacks one its entry in /dev/char.
//
// udev makes none for NVIDIA's devices. runc 1.1.3 to 1.1.6, and systemd before
// 240, leave a device with no entry out of a container's unit, and the next
// `systemctl daemon-reload` then takes it from the running container.
func NameForSystemd(devices []*cdi.DeviceNode) error {
	const dir, booted = "/dev/char", "/run/systemd/system" // see sd_booted(3)
	if _, err := os.Stat(booted); err != nil {
		return nil //nolint:nilerr // there is no systemd to name them for
	}
	var errs []error
	for _, d := range devices {
		path := fmt.Sprintf("%s/%d:%d", dir, d.Major, d.Minor)
		if _, err := os.Lstat(path); err == nil || d.Major == 0 {
			continue
		}
		// A link would dangle for a new partition, which may have no node on the host.
		// This node has no permissions, so it opens the device to nobody new.
		err := os.MkdirAll(dir, 0o755)
		if err == nil {
			err = unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(uint32(d.Major), uint32(d.Minor))))
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			errs = append(errs, fmt.Errorf("making %s: %w", path, err))
		}
	}
	return errors.Join(errs...)
}
