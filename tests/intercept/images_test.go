package intercept

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"gpu-shared.io/gpu-shared/tests/lab"
	"gpu-shared.io/gpu-shared/tests/simgpu"
)

// What c/linked.c prints in a share of 1Gi.
const linkedOutput = "1 0 0 2"

func TestAProgramLinkedAgainstOurLibrariesRunsUnderTheCap(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain, oneCard)
	for _, flags := range [][]string{{"-pie", "-fPIE"}, {"-no-pie", "-fno-PIE"}, {"-Wl,-z,now"}} {
		program := compile(t, append(flags, source("linked.c"), "-L"+r.Dir, "-lcuda", "-lnvidia-ml")...)
		equal(t, "the output", lab.Output(t, r.Command(program)), linkedOutput)
	}
}

func TestTheCapHoldsBehindAPreloadedLibraryThatReplacesDlsym(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain, oneCard)
	cmd := r.program("caller")
	cmd.Env = append(cmd.Env, "LD_PRELOAD="+compile(t, "-shared", "-fPIC", source("preloaded.c"), "-ldl"))
	c := startCaller(t, cmd)
	c.context(0)
	c.alloc(MiB)
	c.refused(shareCap)
	lab.Await(t, "the preloaded library to see both", func() bool { return strings.Count(c.Stderr(), "preloaded") == 2 })
}

func TestASymbolThatTheDriverLacksStaysMissing(t *testing.T) {
	config := simgpu.Config{Models: "t4", Without: []string{"cuMemAllocAsync", "cuDeviceGetUuid_v2", "cuEventQuery", "nvmlDeviceGetMemoryInfo"}}
	eachBuild(t, config, func(t *testing.T, r *rig) {
		c := r.process()
		for _, name := range config.Without {
			address, _ := c.symbol(name)
			equal(t, name, address, "0")
		}
		c.refused(shareCap)
		equal(t, "NVML's total", c.all("nvmlDeviceGetMemoryInfo_v2", c.nvmlDevice(0), words{nvmlMemoryV2, 0})[1], shareCap)
	})
}

func TestTheLibrariesRunOnGlibc217(t *testing.T) {
	t.Parallel()
	sysroot := lab.OldSysroot(t)
	r := newRig(t, plain, oneCard)
	program := compile(t, "--sysroot="+sysroot, "-B"+sysroot+"/usr/lib64", "-L"+sysroot+"/usr/lib64", "-L"+sysroot+"/lib64",
		"-no-pie", "-Wl,-dynamic-linker,"+sysroot+"/lib64/ld-2.17.so", source("caller.c"), "-pthread", "-ldl")
	run := func(share *Share) *caller {
		cmd := exec.Command(program)
		cmd.Env = []string{"LD_LIBRARY_PATH=" + share.Dir + ":" + sysroot + "/lib64"}
		return startCaller(t, cmd)
	}
	c := run(r.Share)
	_, libc := c.symbol("malloc")
	equal(t, "the C library", libc, sysroot+"/lib64/libc.so.6")
	c.context(0)
	c.alloc(room)
	c.refused(2 * MiB)
	equal(t, "NVML's total", c.nvml(0).total, shareCap)
	c.said("out of memory")

	real535 := NewShare(t, plain.libraries(t), lab.RealDriver(t, "535"))
	c = run(real535)
	equal(t, "the real driver's version", c.call("cuDriverGetVersion", out), 12020)
	address, _ := c.symbol("cuCtxCreate_v4")
	equal(t, "a hook that it lacks", address, "0")
}

// inImage returns a command that sees the share as a container does: in /.gpu-shared, with the
// container libraries in place of the driver's and over a compat driver, on a read-only root with
// no /tmp of its own. It needs root.
func (r *rig) inImage(uid string) *exec.Cmd {
	const script = `
		share=$1 ours=$2 driver=$3 program=$4 uid=$5 root=$6
		mount -t tmpfs -o mode=755 tmpfs "$root"
		cd "$root"
		for dir in /usr /bin /lib /lib64 /proc "$driver"; do
			[ ! -e "$dir" ] || { mkdir -p ".$dir" && mount --rbind "$dir" ".$dir"; }
		done
		mkdir -p .gpu-shared driver compat
		mount --bind "$share" .gpu-shared
		place() { touch "$2" && mount --bind "$1" "$2"; }
		place "$ours/libcuda.so.1" driver/libcuda.so.1
		place "$ours/libcuda.so.1" compat/libcuda.so.999
		place "$ours/libnvidia-ml.so.1" driver/libnvidia-ml.so.1
		place "$program" caller
		mount -o remount,ro "$root"
		exec chroot --userspec="$uid:$uid" . env -i LD_LIBRARY_PATH=/driver /caller`
	cmd := exec.Command("sh", "-ec", script, "sh", r.Dir, lab.Built(r.t, "libexec/gpu-shared/container"), r.sim.Root(),
		lab.Built(r.t, "test/intercept/plain/caller"), uid, lab.TempDir(r.t))
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	return cmd
}

func TestThreeUsersWithEmptyEnvironmentsOnAReadOnlyRootShareOneCap(t *testing.T) {
	lab.NeedRoot(t)
	t.Parallel()
	r := newRig(t, plain, oneCard)
	var c *caller
	for _, uid := range []string{"0", "1000", "65534"} {
		c = startCaller(t, r.inImage(uid))
		c.context(0)
		c.alloc(ceiling/3 - contextCost)
		equal(t, "NVML's total", c.nvml(0).total, shareCap)
	}
	c.refused(2 * MiB)
}

func TestACoveredCompatDriverIsTheSameLibrary(t *testing.T) {
	lab.NeedRoot(t)
	t.Parallel()
	r := newRig(t, plain, oneCard)
	c := startCaller(t, r.inImage("1000"))
	allocate, _ := c.symbol("cuMemAlloc_v2", "/compat/libcuda.so.999")
	c.context(0)
	address := c.call(allocate, out, room)
	c.refused(2 * MiB)
	c.call("cuMemFree_v2", address)
	r.holds(c, contextCost)
}

func TestAProcessInItsOwnUserAndPidNamespacesIsCapped(t *testing.T) {
	lab.NeedRoot(t)
	t.Parallel()
	r := newRig(t, plain, oneCard)
	inNamespaces := func() *caller {
		cmd := r.program("caller")
		ids := []syscall.SysProcIDMap{{ContainerID: 0, HostID: os.Getuid(), Size: 1}}
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID, UidMappings: ids}
		c := startCaller(t, cmd)
		equal(t, "the pid", c.pid, 1)
		c.context(0)
		return c
	}
	inNamespaces().alloc(512 * MiB)
	equal(t, "free memory", inNamespaces().free(), room-contextCost-512*MiB)
}

func TestTheHostLibrariesFindTheShareAfterAChangeOfDirectory(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain, oneCard)
	cmd := r.program("caller")
	cmd.Dir = filepath.Dir(r.Dir)
	cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+filepath.Base(r.Dir))
	c := startCaller(t, cmd)
	chdir, _ := c.symbol("chdir")
	c.call(chdir, "/")
	c.context(0)
	equal(t, "free memory", c.free(), room)
}
