package simgpu

// #include "state.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	socketPath = "run/nvidia-persistenced/socket"
	procDriver = "/proc/driver"

	// Linux keeps these majors for local use, so no real driver is ever opened through our nodes.
	cardMajor, uvmMajor, capMajor = 120, 121, 122
)

func (n *Node) makeRoot() (err error) {
	if n.root, err = os.MkdirTemp("", "simgpu-"); err != nil {
		return err
	}
	if n.root, err = filepath.Abs(n.root); err != nil {
		return err
	}
	socket := filepath.Join(n.root, socketPath)
	if len(socket) >= len(unix.RawSockaddrUnix{}.Path)-1 {
		return fmt.Errorf("%s is too long for a socket: set TMPDIR to a shorter path", socket)
	}
	// Each folder gets its mode by hand: any uid must get in, whatever the umask.
	for dir := range strings.FieldsSeq(`. usr usr/bin usr/lib64 dev dev/nvidia-caps run
		run/nvidia-persistenced proc proc/driver proc/driver/nvidia-caps`) {
		dir = filepath.Join(n.root, dir)
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chmod(dir, 0o755)); err != nil {
			return err
		}
	}
	if n.listener, err = net.ListenUnix("unixpacket", &net.UnixAddr{Name: socket}); err != nil {
		return err
	}
	errs := []error{
		os.Chmod(socket, 0o666),
		n.makeNode("nvidiactl", cardMajor, 255),
		n.makeNode("nvidia-uvm", uvmMajor, 0),
		n.makeNode("nvidia-uvm-tools", uvmMajor, 1),
		n.writeFile("proc/driver/nvidia-caps/mig-minors", migMinors(len(n.cards)), 0o444),
		n.installDriver(firstVersion),
	}
	for _, c := range n.cards {
		errs = append(errs, n.makeNode(fmt.Sprint("nvidia", c.minor), cardMajor, c.minor))
	}
	if n.config.Vulkan != "" {
		errs = append(errs, n.installVulkan())
	}
	if n.config.NvidiaSMI != "" {
		program, err := os.ReadFile(n.config.NvidiaSMI)
		errs = append(errs, err, n.writeFile("usr/bin/nvidia-smi", program, 0o755))
	}
	return errors.Join(errs...)
}

func (n *Node) writeFile(name string, content []byte, mode os.FileMode) error {
	path := filepath.Join(n.root, name)
	return errors.Join(os.WriteFile(path, content, mode), os.Chmod(path, mode))
}

// makeNode makes a character device. Without the right to, a plain file serves every use but a
// container's.
func (n *Node) makeNode(name string, major, minor int) error {
	path := filepath.Join(n.root, "dev", name)
	err := unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(uint32(major), uint32(minor))))
	if errors.Is(err, unix.EPERM) {
		return n.writeFile("dev/"+name, nil, 0o666)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("make %s: %w", path, err)
	}
	return os.Chmod(path, 0o666)
}

// capMinor is the minor of an instance's capability node. Those of its compute instances follow.
func capMinor(cardMinor, instance int) int {
	return 3 + (cardMinor*C.MAX_INSTANCES+instance)*(1+C.MAX_SLICES)
}

func migMinors(cards int) []byte {
	table := []byte("config 1\nmonitor 2\n")
	for gpu := range cards {
		for gi := range int(C.MAX_INSTANCES) {
			minor := capMinor(gpu, gi)
			table = fmt.Appendf(table, "gpu%d/gi%d/access %d\n", gpu, gi, minor)
			for ci := range int(C.MAX_SLICES) {
				table = fmt.Appendf(table, "gpu%d/gi%d/ci%d/access %d\n", gpu, gi, ci, minor+1+ci)
			}
		}
	}
	return table
}

// MountProc shows the driver root's proc/driver at /proc/driver until Close, because NVIDIA's
// toolkit looks for mig-minors only there. The caller must have a mount namespace of its own.
func (n *Node) MountProc() error {
	err := os.ErrClosed
	n.locked(func() {
		if err = nil; !n.procMount {
			err = unix.Mount(n.root+procDriver, procDriver, "", unix.MS_BIND, "")
			n.procMount = err == nil
		}
	})
	if err != nil {
		return fmt.Errorf("mount %s: %w", procDriver, err)
	}
	return nil
}
