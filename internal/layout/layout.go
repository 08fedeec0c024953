// Package layout says where gpu-shared's files are, on a node and in a container.
package layout

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// The variables that every program reads from its own environment, and their defaults.
const (
	ConfigVariable     = "GPU_SHARED_CONFIG"
	StateDirVariable   = "GPU_SHARED_STATE_DIR"
	DriverRootVariable = "GPU_SHARED_DRIVER_ROOT"
	LogLevelVariable   = "GPU_SHARED_LOG_LEVEL"

	DefaultConfig     = "/etc/gpu-shared/config.toml"
	DefaultStateDir   = "/run/gpu-shared"
	DefaultDriverRoot = "/"
)

// TenantDir is where a container finds its pages and the real driver. The
// container's build of the intercept library is linked against this path.
const TenantDir = "/.gpu-shared"

// HostDir is what `setup host` makes. The libraries in the loader's cache are built with this path.
const HostDir = "/etc/gpu-shared/host"

// AbstractSocket is JoinSocket for a program in Apptainer, which has the host's network but not its files.
const AbstractSocket = "@gpu-shared"

// Group may have guarantees for its own processes, and read the history.
const Group = "gpu-shared"

// HookProgram is the file name of our OCI hook.
const HookProgram = "gpu-shared-hook"

// NRIPlugin is the name by which a runtime can require our NRI plugin.
const NRIPlugin = "gpu-shared"

// ReadVariable is set for the hook of a share that kubelet allocated. It lists the container's GPU_SHARED_
// variables that went into that share, so that the hook can warn of the others.
const ReadVariable = "GPU_SHARED_VARIABLES_READ"

// RestartGrace is how long a container's room stays booked for its engine to start
// it again. Docker waits up to a minute between the starts of one that keeps crashing.
const RestartGrace = 75 * time.Second

// Libraries are the driver's libraries that we stand in for, less their ".1".
var Libraries = []string{"libcuda.so", "libnvidia-ml.so"}

// Version is set by the linker.
var Version = "unknown"

// Config gives the path of the config file.
func Config() string {
	return cmp.Or(os.Getenv(ConfigVariable), DefaultConfig)
}

// StateDir gives the folder of the daemon's socket, ledger and pages.
func StateDir() string {
	return cmp.Or(os.Getenv(StateDirVariable), DefaultStateDir)
}

// Socket gives the path of the daemon's socket.
func Socket(stateDir string) string {
	return filepath.Join(stateDir, "daemon.sock")
}

// JoinSocket gives the path at which the intercept library asks for its share.
func JoinSocket(stateDir string) string {
	return filepath.Join(stateDir, "join.sock")
}

// HostState gives the link by which the libraries of `setup host` find the state folder.
func HostState() string {
	return filepath.Join(HostDir, "state")
}

// ServesHost reports whether `setup host` has been run for a state folder.
func ServesHost(stateDir string) bool {
	target, err := os.Readlink(HostState())
	return err == nil && target == filepath.Clean(stateDir)
}

// IsSystemLibrary reports whether a library is one that `setup host` puts in the loader's cache.
func IsSystemLibrary(path string) bool {
	return strings.Contains(path, "/libexec/gpu-shared/system/")
}

// DaemonLock gives the file that the daemon keeps locked while it runs.
func DaemonLock(stateDir string) string {
	return filepath.Join(stateDir, "daemon.lock")
}

// NRILock gives a file that exists on a node that uses our NRI plugin, and has a shared lock while that is connected.
func NRILock(stateDir string) string {
	return filepath.Join(stateDir, "nri.lock")
}

// SharesDir gives the folder that holds a folder of pages for each share, named by its id.
func SharesDir(stateDir string) string {
	return filepath.Join(stateDir, "shares")
}

// HistoryDir gives the folder of the ended shares' records.
func HistoryDir(stateDir string) string {
	return filepath.Join(lastingDir(stateDir), "history")
}

// CordonDir gives the folder that has a file for each cordoned card, named by its UUID, with the reason in it.
func CordonDir(stateDir string) string {
	return filepath.Join(lastingDir(stateDir), "cordons")
}

// lastingDir is for what must outlive a reboot, as the default state folder does not.
func lastingDir(stateDir string) string {
	if filepath.Clean(stateDir) == DefaultStateDir {
		return "/var/lib/gpu-shared"
	}
	return stateDir
}

// Install is where the programs and their private files lie.
type Install struct {
	Bin     string
	Libexec string
}

// Library gives the path of one of Libraries, in the build for a variant such as "container". With
// parking it is the build that sees every CUDA call, which only a tenant that may be parked pays for.
func (i Install) Library(variant, name string, parking bool) string {
	if parking && name == Libraries[0] {
		variant += "-parking"
	}
	return filepath.Join(i.Libexec, variant, name+".1")
}

// VulkanLayer gives the path of our Vulkan layer.
func (i Install) VulkanLayer() string {
	return filepath.Join(i.Libexec, "system", VulkanLayer)
}

// FindInstall looks beside the running program, so that a build tree and a
// package work alike.
func FindInstall() (Install, error) {
	self, err := os.Executable()
	if err != nil {
		return Install{}, err
	}
	bin := filepath.Dir(self)
	return Install{Bin: bin, Libexec: filepath.Join(bin, "..", "libexec", "gpu-shared")}, nil
}
