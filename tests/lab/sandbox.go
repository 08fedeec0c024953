package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The program runs three times over: outside, to make and remove the cgroups; as the sandbox's
// init, to furnish it and to reap; and inside, to do its work. stageVariable says which.
const (
	stageVariable = "LAB_STAGE"
	stageInit     = "init"
	stageInside   = "inside"

	// sandboxBuild is build/, at a path that every user can reach wherever the checkout is.
	sandboxBuild = "/run/lab/build"
)

// Sandbox moves a program that root runs into mount, pid, network and cgroup namespaces of its
// own, with an empty /run and with overlays on /etc, /opt and /var. Engines then find none of the
// machine's own, and whichever way the program ends, no process, mount or temporary file is left.
//
// Call it first in main or TestMain. It starts the program again, and returns only in that copy.
func Sandbox() {
	var stage func() (int, error)
	switch {
	case os.Geteuid() != 0 || sandboxed():
		return
	case os.Getenv(stageVariable) == stageInit:
		stage = runInit
	default:
		stage = runOutside
	}
	// Both the parent-death signal and a new cgroup namespace belong to a thread.
	runtime.LockOSThread()
	status, err := stage()
	if err != nil {
		fmt.Fprintln(os.Stderr, "sandbox:", err)
		status = 1
	}
	os.Exit(status)
}

func sandboxed() bool { return os.Getenv(stageVariable) == stageInside }

// NeedSandbox ends a test that may not mount, or start engines.
func NeedSandbox(t TB) {
	t.Helper()
	NeedRoot(t)
	if !sandboxed() {
		t.Fatalf("TestMain must call lab.Sandbox")
	}
}

// Running returns the sandbox's processes of the program with that file name.
func Running(program string) (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && Runs(pid, program) {
			pids = append(pids, pid)
		}
	}
	return pids
}

// Runs reports whether a process of the sandbox runs the program with that file name.
func Runs(pid int, program string) bool {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	return sandboxed() && filepath.Base(path) == program
}

// outside returns a command that runs with the machine's own network and files.
// The sandbox's TMPDIR is not there.
func outside(args ...string) *exec.Cmd {
	if sandboxed() {
		args = append([]string{"nsenter", "--mount=/proc/1/fd/3", "--net=/proc/1/fd/4", "env", "--unset=TMPDIR"}, args...)
	}
	return exec.Command(args[0], args[1:]...)
}

// Again returns a command that runs this program with other arguments, in a sandbox of its own.
func Again(args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), stageVariable+"=")
	return cmd
}

// again returns a command that runs this program at the next stage.
func again(stage string, env ...string) *exec.Cmd {
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: os.Args,
		Env:   slices.Concat(os.Environ(), env, []string{stageVariable + "=" + stage}),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
	}
}

// startAndRelay starts cmd, and passes on to it the signals that would end this process.
func startAndRelay(cmd *exec.Cmd) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	return nil
}

func runOutside() (status int, err error) {
	cmd := again(stageInit)
	for _, path := range []string{"/proc/self/ns/mnt", "/proc/self/ns/net"} {
		namespace, err := os.Open(path)
		if err != nil {
			return 0, err
		}
		cmd.ExtraFiles = append(cmd.ExtraFiles, namespace)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET,
		Pdeathsig:  unix.SIGKILL,
	}
	name := fmt.Sprint("gpu-shared-lab-", os.Getpid())
	cmd.Env = append(cmd.Env, cgroupVariable+"="+name)
	groups, err := findCgroups(name)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, groups.remove()) }()
	if err := startAndRelay(cmd); err != nil {
		return 0, err
	}
	_ = cmd.Wait()
	return shellStatus(cmd.ProcessState.Sys().(syscall.WaitStatus)), nil
}

func runInit() (int, error) {
	// Only `outside` may use the way out, and it opens these by path.
	unix.CloseOnExec(3)
	unix.CloseOnExec(4)
	if err := furnish(); err != nil {
		return 0, err
	}
	cmd := again(stageInside, "TMPDIR=/run/tmp")
	if err := startAndRelay(cmd); err != nil {
		return 0, err
	}
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if pid == cmd.Process.Pid {
			return shellStatus(status), nil
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, err
		}
	}
}

// furnishing ends by sharing the mounts, as systemd does, but only within the sandbox.
const furnishing = `
	mount -t tmpfs -o mode=755 lab /run
	mkdir -m 1777 /run/tmp
	mkdir -p "$2"
	mount --bind "$1" "$2"
	for dir in /etc /opt /var; do
		mkdir -p /run/lab$dir/upper /run/lab$dir/work
		mount -t overlay -o lowerdir=$dir,upperdir=/run/lab$dir/upper,workdir=/run/lab$dir/work lab $dir
	done
	rm -rf /etc/docker /etc/containerd /etc/cdi /etc/gpu-shared
	mount --make-rshared /`

func furnish() error {
	groups, err := findCgroups(os.Getenv(cgroupVariable))
	if err != nil {
		return err
	}
	if err := groups.enter(); err != nil {
		return err
	}
	// Nothing may be mounted or unmounted before this has succeeded.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("making the mounts private: %w", err)
	}
	if err := errors.Join(
		mount("proc", "/proc", ""),
		unix.Unmount("/sys", unix.MNT_DETACH),
		mount("sysfs", "/sys", ""),
		groups.mount(),
		loopbackUp(),
	); err != nil {
		return err
	}
	out, err := exec.Command("sh", "-euc", furnishing, "sh", Source("build"), sandboxBuild).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

func mount(kind, dir, options string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(kind, dir, kind, 0, options); err != nil {
		return fmt.Errorf("mounting %s on %s: %w", kind, dir, err)
	}
	return nil
}

func loopbackUp() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}

func mountsUnder(dir string) ([]string, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Clean(dir)))
	var points []string
	for _, m := range mounts {
		points = append(points, m.Mountpoint)
	}
	return points, err
}

// removeAll removes dir, but never what is mounted under it.
func removeAll(dir string) error {
	points, err := mountsUnder(dir)
	if err != nil {
		return err
	}
	slices.SortFunc(points, func(a, b string) int { return strings.Compare(b, a) })
	for _, point := range points {
		// A mount may have gone since it was listed.
		err := unix.Unmount(point, unix.MNT_DETACH)
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("unmounting %s: %w", point, err)
		}
	}
	return os.RemoveAll(dir)
}
