package doctor

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"gpu-shared.io/gpu-shared/internal/config"
	"gpu-shared.io/gpu-shared/internal/layout"
	"gpu-shared.io/gpu-shared/limiter/client"
)

const restartDaemon = "run `systemctl restart gpu-shared`, which stops no container"

func (v *visit) checkFiles(context.Context) {
	const reinstall = "install gpu-shared again"
	programs := []string{filepath.Join(v.install.Libexec, "nvidia-cdi-hook")}
	for _, name := range []string{"gpu-shared-runtime", layout.HookProgram, "containerd-shim-gpu-shared-v2"} {
		programs = append(programs, filepath.Join(v.install.Bin, name))
	}
	for _, path := range programs {
		if _, err := exec.LookPath(path); err != nil {
			v.note(Fail, reinstall, "%s is missing, or cannot be run", path)
		}
	}
	libraries := []string{v.install.VulkanLayer()}
	for _, variant := range []string{"container", "host", "exec", "refuse"} {
		for _, name := range layout.Libraries {
			libraries = append(libraries, v.install.Library(variant, name, false), v.install.Library(variant, name, variant != "refuse"))
		}
	}
	for _, path := range slices.Compact(libraries) {
		if library, err := elf.Open(path); err != nil {
			v.note(Fail, reinstall, "the intercept library %s is missing or damaged", path)
		} else {
			_ = library.Close()
		}
	}
	if !v.failed(v.check) {
		v.note(Pass, "", "all files of gpu-shared %s are in %s", layout.Version, filepath.Dir(v.install.Bin))
	}
}

func (v *visit) checkKernel(context.Context) {
	if fd, err := unix.PidfdOpen(os.Getpid(), 0); err != nil {
		v.note(Warn, "use Linux 5.3 or later", "it has no pidfd_open (%v), so the watchdog cannot kill a process", err)
	} else {
		_ = unix.Close(fd)
	}
	// The library's own test for v2 panics where the folder cannot be examined.
	var mount unix.Statfs_t
	if unix.Statfs("/sys/fs/cgroup", &mount) == nil && mount.Type == unix.CGROUP2_SUPER_MAGIC {
		v.note(Pass, "", "cgroup v2")
	} else if dir, err := cgroups.FindCgroupMountpoint("", "devices"); err == nil {
		v.note(Pass, "", "cgroup v1, with devices at %s", dir)
	} else {
		v.note(Fail, "mount cgroup2 on /sys/fs/cgroup", "neither cgroup v2 nor the devices controller of v1 is mounted, so the daemon cannot tell which container a process is in")
	}
}

func (v *visit) checkDaemon(ctx context.Context) {
	status, err := client.New(v.paths.StateDir).Status(ctx)
	if client.CodeOf(err) == client.CodeNotReady {
		v.note(Fail, "install or load NVIDIA's driver until `nvidia-smi` works, or give the daemon its --driver-root. It needs no restart for a driver that loads late",
			"it is running, but grants no share yet: %v", err)
		return
	}
	if err != nil {
		v.note(Fail, "run `systemctl start gpu-shared`, and see `journalctl -u gpu-shared` if it does not stay up",
			"no daemon answers on %s", layout.Socket(v.paths.StateDir))
		return
	}
	v.daemonServes = true
	before := len(v.findings)
	if status.Version != layout.Version {
		v.note(Warn, restartDaemon, "it is version %s, and %s is installed", status.Version, layout.Version)
	}
	if v.status != nil && v.status.Driver != status.Driver {
		v.note(Warn, restartDaemon, "it started on driver %s, and the node now has %s", status.Driver, v.status.Driver)
	}
	v.checkDaemonsConfig(status.Config)
	for _, kind := range v.ownNamespaces() {
		v.note(Fail, "run it in the host's namespaces: take settings like PrivateTmp and ProtectSystem out of what `systemctl cat gpu-shared` shows",
			"it runs in a %s namespace of its own, so it and the containers do not see each other", kind)
	}
	if v.status = &status; len(v.findings) == before {
		v.note(Pass, "", "it answers on %s; shares: %d", layout.Socket(v.paths.StateDir), len(status.Shares))
	}
}

// checkDaemonsConfig compares the config that the daemon read with that file as it is now.
func (v *visit) checkDaemonsConfig(read client.ConfigFile) {
	switch now, err := config.Load(read.Path); {
	case errors.Is(err, fs.ErrPermission):
	case err != nil:
		v.note(Warn, "correct the file first, or the daemon will not start again", "it has an older config than %s, which no longer loads", read.Path)
	case now.SHA256 != read.SHA256:
		v.note(Warn, restartDaemon, "it has an older config than %s, which has changed since the daemon started", read.Path)
	}
	if v.config != nil && v.config.Path != read.Path && v.config.SHA256 != read.SHA256 {
		v.note(Warn, "give the daemon, the engines and doctor the same GPU_SHARED_CONFIG", "it read the config %s, and doctor checked %s", read.Path, v.config.Path)
	}
}

// ownNamespaces gives the kinds in which the daemon differs from us. Only root can tell.
func (v *visit) ownNamespaces() (kinds []string) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: layout.Socket(v.paths.StateDir)})
	if err != nil {
		return nil
	}
	defer conn.Close()
	file, err := conn.File()
	if err != nil {
		return nil
	}
	defer file.Close()
	peer, err := unix.GetsockoptUcred(int(file.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return nil
	}
	for _, kind := range [][2]string{{"mnt", "mount"}, {"pid", "pid"}, {"cgroup", "cgroup"}} {
		ours, errOurs := os.Stat("/proc/self/ns/" + kind[0])
		theirs, errTheirs := os.Stat(fmt.Sprintf("/proc/%d/ns/%s", peer.Pid, kind[0]))
		if errOurs == nil && errTheirs == nil && !os.SameFile(ours, theirs) {
			kinds = append(kinds, kind[1])
		}
	}
	return kinds
}
