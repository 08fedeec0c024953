package simgpu

// #include "state.h"
import "C"

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const firstVersion = "595.58.03"

var (
	libraries      = []string{"libcuda.so", "libnvidia-ml.so"}
	cgroupSymbols  = []string{"nvmlDeviceSetMemoryLimits_v1", "nvmlDeviceGetMemoryLimits_v1"}
	versionPattern = regexp.MustCompile(`^\d{1,8}(\.\d{1,8}){1,2}$`)
)

func findLibDir() (string, error) {
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		built := filepath.Join(dir, "build/simgpu")
		if _, err := os.Stat(built); err == nil {
			return built, nil
		}
	}
	return "", errors.New("the simulated libraries are not built: run `make build/bin/simgpu`")
}

// DriverVersion is the version in the names of the libraries' files, which NVML reports too.
func (n *Node) DriverVersion() (version string) {
	n.locked(func() { version = n.version })
	return version
}

// UpgradeDriver replaces the libraries' files with those of another version, such as "600.10.01".
// Processes that have loaded the old ones carry on.
func (n *Node) UpgradeDriver(version string) error {
	err := os.ErrClosed
	n.locked(func() { err = n.installDriver(version) })
	return err
}

func (n *Node) installDriver(version string) error {
	if !versionPattern.MatchString(version) || version == n.version {
		return fmt.Errorf("%q is not a new driver version, such as 600.10.01", version)
	}
	missing := slices.Clone(n.config.Without)
	if !n.config.CgroupLimits {
		missing = append(missing, cgroupSymbols...)
	}
	install, err := n.describeInstall(missing)
	if err != nil {
		return err
	}
	for _, name := range libraries {
		image, err := os.ReadFile(filepath.Join(n.config.LibDir, name))
		if err != nil {
			return fmt.Errorf("%w: run `make build/bin/simgpu`", err)
		}
		at := bytes.Index(image, []byte(C.INSTALL_MARKER))
		if at < 0 {
			return fmt.Errorf("%s in %s is not a simulated library", name, n.config.LibDir)
		}
		copy(image[at:], bytesOf(install))
		if missing, err = hideSymbols(image, missing); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if err := n.replaceLibrary(name, version, image); err != nil {
			return err
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("the simulated driver has no symbol %q to go without", missing[0])
	}
	n.version = version
	setText(&n.state.version, version)
	return nil
}

func (n *Node) describeInstall(missing []string) (*C.struct_install, error) {
	var socket unix.Stat_t
	if err := unix.Stat(filepath.Join(n.root, socketPath), &socket); err != nil {
		return nil, err
	}
	install := &C.struct_install{socket_dev: C.uint64_t(socket.Dev), socket_ino: C.uint64_t(socket.Ino)}
	names := " " + strings.Join(missing, " ") + " "
	if len(names) >= len(install.missing) {
		return nil, fmt.Errorf("the names of the missing symbols pass %d bytes", len(install.missing))
	}
	setText(&install.root, n.root)
	setText(&install.missing, names)
	return install, nil
}

// hideSymbols hides the named symbols from all but the library itself, which may still call them.
// It returns those that it did not find.
func hideSymbols(image []byte, names []string) ([]string, error) {
	file, err := elf.NewFile(bytes.NewReader(image))
	if err != nil {
		return nil, err
	}
	symbols, err := file.DynamicSymbols()
	if err != nil {
		return nil, err
	}
	const visibility = unsafe.Offsetof(elf.Sym64{}.Other)
	// DynamicSymbols leaves out the table's first, null, entry.
	table := image[file.SectionByType(elf.SHT_DYNSYM).Offset+elf.Sym64Size:]
	for i, symbol := range symbols {
		if symbol.Section != elf.SHN_UNDEF && slices.Contains(names, symbol.Name) {
			table[i*elf.Sym64Size+int(visibility)] = byte(elf.STV_HIDDEN)
			names = slices.DeleteFunc(names, func(name string) bool { return name == symbol.Name })
		}
	}
	return names, nil
}

func (n *Node) replaceLibrary(name, version string, image []byte) error {
	if err := n.writeFile("usr/lib64/"+name+"."+version, image, 0o755); err != nil {
		return err
	}
	path := filepath.Join(n.LibraryDir(), name)
	errs := []error{os.Symlink(name+"."+version, path+".new"), os.Rename(path+".new", path+".1")}
	if n.version == "" {
		return errors.Join(append(errs, os.Symlink(name+".1", path))...)
	}
	return errors.Join(append(errs, os.Remove(path+"."+n.version))...)
}

const vulkanManifest = "usr/share/vulkan/icd.d/nvidia_icd.json"

// installVulkan gives the driver the names by which the loader, and NVIDIA's toolkit, find NVIDIA's.
func (n *Node) installVulkan() error {
	const name = "libGLX_nvidia.so"
	image, err := os.ReadFile(filepath.Join(n.config.LibDir, name))
	if err != nil {
		return fmt.Errorf("%w: run `tests/lab/fetch vulkan` and `make test-builds`", err)
	}
	for _, dir := range []string{"usr/share", "usr/share/vulkan", "usr/share/vulkan/icd.d"} {
		err = errors.Join(err, os.Mkdir(filepath.Join(n.root, dir), 0o755), os.Chmod(filepath.Join(n.root, dir), 0o755))
	}
	return errors.Join(err,
		n.writeFile("usr/lib64/"+name+"."+n.version, image, 0o755), os.Symlink(name+"."+n.version, filepath.Join(n.LibraryDir(), name+".0")),
		n.writeFile(vulkanManifest, []byte(`{"file_format_version": "1.0.1", "ICD": {"library_path": "`+name+`.0", "api_version": "1.4.0"}}`), 0o644))
}
